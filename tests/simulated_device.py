"""An accelerator for machines that have none: tensors that report the `meta` device and compute on the CPU."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
# As on a GPU, these accept CPU tensors as the source or as indices.
_MIXED_DEVICE_OPERATORS = (aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        # A view of a normal tensor is a normal tensor, even in inference mode.
        with torch.inference_mode(values.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
            )
        tensor.cpu_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.cpu_values!r})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        return (self.cpu() if force else super()).numpy(force=force)

    def new_tensor(self, values, **options):
        return self.cpu_values.new_tensor(values, **options).to(DEVICE)


def _dispatch(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_on_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    if is_on_device and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        is_allowed = operator.overloadpacket is aten.copy_ or not tensors[0].is_cpu
        if not (is_allowed and operator.overloadpacket in _MIXED_DEVICE_OPERATORS):
            raise RuntimeError(f"{operator} got tensors on two devices")
    if kwargs.get("device") is not None:
        is_on_device = kwargs["device"].type == DEVICE.type
        kwargs = kwargs | {"device": torch.device("cpu")}
    inner_args, inner_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.cpu_values, (args, kwargs))
    output = operator(*inner_args, **inner_kwargs)
    if tensors and output is getattr(tensors[0], "cpu_values", tensors[0]):
        return tensors[0]
    return tree_map_only(torch.Tensor, DeviceTensor, output) if is_on_device else output


class DeviceMode(TorchDispatchMode):
    """Attributes:
    launches: the operators that would be a kernel or a copy on a GPU.
    synchronizations: those for which the host would wait for the GPU.
    """

    def __init__(self):
        super().__init__()
        self.launches = []
        self.synchronizations = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Inference mode passes composite operators, such as `to`, without decomposing them.
        with self:
            if (output := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return output
        output = _dispatch(operator, args, kwargs)
        inputs, outputs = (
            [leaf for leaf in tree_leaves(tree) if isinstance(leaf, DeviceTensor)] for tree in ((args, kwargs), output)
        )
        if (inputs or outputs) and not operator.is_view:
            self.launches.append(operator)
            is_copy = operator is aten._to_copy.default and bool(inputs) != bool(outputs)
            has_dynamic_shape = torch.Tag.dynamic_output_shape in operator.tags
            if operator.overloadpacket in _MIXED_DEVICE_OPERATORS[1:]:
                has_dynamic_shape = any(index is not None and index.dtype == torch.bool for index in args[1])
            reads_value = torch.Tag.data_dependent_output in operator.tags
            if has_dynamic_shape or reads_value or (is_copy and not kwargs.get("non_blocking")):
                self.synchronizations.append(operator)
        return output


@contextmanager
def simulate_device():
    """Yield a `DeviceMode`. On `DEVICE`, as on a GPU, an operator then raises if it also gets a CPU tensor."""
    create_tensor = torch.tensor
    with pytest.MonkeyPatch.context() as patch, DeviceMode() as mode:
        # Otherwise `torch.tensor(values, device=DEVICE)` discards the values before any operator sees them.
        patch.setattr(
            torch, "tensor", lambda values, device=None, **options: create_tensor(values, **options).to(device)
        )
        yield mode
