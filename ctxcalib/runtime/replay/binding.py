"""Turning recorded operations into calls that write to preallocated tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ctxcalib.runtime.replay.recording import (
    FILL_OPERATORS,
    Operation,
    Outputs,
    get_storage_id,
    list_tensors,
    map_tensors,
)

Call = Callable[[], object]

_ARITHMETIC_OPERATORS = {"add", "sub", "rsub", "mul", "div", "add_", "sub_", "mul_", "div_"}


@torch.inference_mode()
def bind_operations(operations: list[Operation], outputs: Outputs) -> Callable[[], Outputs]:
    """Return a function that repeats `operations`, and returns `outputs`.

    Each other result takes the memory of one that is no longer needed, which is still in the CPU's cache.
    """
    storages = dict(_assign_storages(operations, outputs))

    def relocate(tensor: Tensor) -> Tensor:
        storage = storages.get(get_storage_id(tensor), tensor.untyped_storage())
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    calls = [
        _bind(item.operator, *map_tensors(relocate, (item.args, item.kwargs, item.results))) for item in operations
    ]

    @torch.inference_mode()
    def run_calls() -> Outputs:
        for call in calls:
            call()
        return outputs

    return run_calls


def _assign_storages(operations: list[Operation], outputs: Outputs) -> Iterator[tuple[int, UntypedStorage]]:
    """Yield each temporary's storage id with the storage that replaces it."""
    last_uses = {key: index for index, item in enumerate(operations) for key in item.reads | item.writes}
    output_ids = set(map(get_storage_id, outputs))
    free_by_size: dict[int, list[UntypedStorage]] = defaultdict(list)
    in_use: dict[int, UntypedStorage] = {}
    for index, operation in enumerate(operations):
        for key, storage in {get_storage_id(result): result.untyped_storage() for result in operation.results}.items():
            if key not in output_ids:
                free = free_by_size[storage.nbytes()]
                in_use[key] = free.pop() if free else storage
                yield key, in_use[key]
        for key in operation.reads | operation.writes:
            if key in in_use and last_uses[key] == index:
                free_by_size[in_use[key].nbytes()].append(in_use.pop(key))


def _bind(operator: Any, args: tuple, kwargs: dict[str, Any], results: Outputs) -> Call:
    """Prefer torch's Python functions, whose overhead is a third of that of `torch.ops`."""
    name = operator.overloadpacket.__name__
    if name in ("_to_copy", "clone"):
        return partial(results[0].copy_, args[0])
    if name == "embedding":
        return partial(torch.index_select, args[0], 0, args[1].view(-1), out=results[0].view(args[1].numel(), -1))
    if name in FILL_OPERATORS:
        return partial(results[0].copy_, operator(*args, **kwargs))
    if name in _ARITHMETIC_OPERATORS and not torch.is_tensor(args[1]) and args[0].element_size() >= 4:
        # torch would convert the Python number to a tensor in every call.
        operands = [args[0], torch.tensor(args[1], dtype=torch.result_type(*args[:2]))]
        function = getattr(torch, name.removeprefix("r").removesuffix("_"))
        options = kwargs | dict(zip(["alpha"], args[2:], strict=False))
        return partial(function, *operands[:: -1 if name == "rsub" else 1], **options, out=(results or args)[0])
    if not results:
        return partial(getattr(Tensor, name, operator), *args, **kwargs)
    if (out_operator := _find_out_operator(operator)) is None:
        return partial(_run_and_copy, partial(operator, *args, **kwargs), results)
    out_names = [parameter.name for parameter in out_operator._schema.arguments if parameter.is_out]
    out_arguments: dict[str, Any] = dict(zip(out_names, results, strict=True))
    if out_function := getattr(torch._VF, name, None) or getattr(torch._C._nn, name, None):
        return partial(out_function, *args, **kwargs, **(out_arguments if len(results) == 1 else {"out": results}))
    return partial(out_operator, *args, **kwargs, **out_arguments)


@cache
def _find_out_operator(operator: Any) -> Any:
    """Return the overload that takes the same inputs and writes to given tensors, if it has a kernel of its own."""

    def list_inputs(overload: Any) -> list[tuple[str, str]]:
        return [(item.name, str(item.type)) for item in overload._schema.arguments if not item.is_out]

    packet = operator.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        if any(item.is_out for item in overload._schema.arguments) and list_inputs(overload) == list_inputs(operator):
            return None if torch.Tag.generated in overload.tags else overload
    return None


def _run_and_copy(call: Call, results: Outputs) -> None:
    for result, output in zip(results, list_tensors(call()), strict=True):
        result.copy_(output)
