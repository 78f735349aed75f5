"""Recording the operators that a function runs, with the memory that each reads and writes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Outputs = tuple[Tensor, ...]

# These read only their argument's shape, dtype and device.
FILL_OPERATORS = {
    "empty_like",
    "full_like",
    "ones_like",
    "zeros_like",
    "new_empty",
    "new_full",
    "new_ones",
    "new_zeros",
}


class Operation(NamedTuple):
    """One call of an ATen operator.

    Attributes:
        results: the tensors that it allocated and returned. Empty for an in-place operator.
        reads: the storage ids of its arguments.
        writes: those of `results`, and of the arguments that it modifies.
    """

    operator: Any
    args: tuple
    kwargs: dict[str, Any]
    results: Outputs
    reads: set[int]
    writes: set[int]


def get_storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in nested sequences and dicts. torch's `tree_map` takes many times longer."""
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def list_tensors(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def record_operations(function: Callable[[], Outputs]) -> tuple[list[Operation], Outputs]:
    """Call `function` once. Return the operations that repeat the call on the same memory, and its outputs.

    The list omits views, constants, and operations whose results are not used.
    """
    with _Recorder() as recorder:
        outputs = function()
    return _remove_unused(list(_remove_constants(recorder.operations)), outputs), outputs


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default imports torch's compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in operator.tags:
            raise RuntimeError(f"{operator} reads a tensor's value on the host, so it cannot be recorded")
        output = operator(*args, **kwargs)
        parameters = operator._schema.arguments
        values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        modified = [values.get(item.name) for item in parameters if item.alias_info and item.alias_info.is_write]
        is_fill = operator.overloadpacket.__name__ in FILL_OPERATORS
        reads = set() if is_fill else set(map(get_storage_id, list_tensors(values)))
        results = [tensor for tensor in list_tensors(output) if get_storage_id(tensor) not in reads]
        writes = set(map(get_storage_id, list_tensors([modified, results])))
        if writes and torch.Tag.inplace_view not in operator.tags:
            # Aliases keep their shapes if the originals are later reshaped in place.
            aliases = map_tensors(Tensor.detach, (args, kwargs, results))
            self.operations.append(Operation(operator, *aliases, reads, writes))  # type: ignore[call-arg]
        return output


def _remove_constants(operations: list[Operation]) -> Iterator[Operation]:
    """A result is constant if nothing modifies it, and it depends on no tensor from before the call."""
    modified = {storage for operation in operations for storage in operation.writes & operation.reads}
    constants: set[int] = set()
    for operation in operations:
        is_random = torch.Tag.nondeterministic_seeded in operation.operator.tags
        if operation.reads <= constants and operation.writes.isdisjoint(modified) and not is_random:
            constants |= operation.writes
        else:
            yield operation


def _remove_unused(operations: list[Operation], outputs: Outputs) -> list[Operation]:
    temporaries = {get_storage_id(result) for operation in operations for result in operation.results}
    unused = temporaries - set(map(get_storage_id, outputs))
    kept = []
    for operation in reversed(operations):
        if not operation.writes <= unused:
            kept.append(operation)
            unused -= operation.reads
    return kept[::-1]
