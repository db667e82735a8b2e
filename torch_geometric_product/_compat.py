"""All access to private APIs of torch and PyG.

``tests/test_compat.py`` fails when a release of either library renames one of them.
"""

import contextlib
import ctypes
from collections.abc import Callable, Collection, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Batch
from torch_geometric.nn import MessagePassing

_MODULE_HOOKS = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)
_MESSAGE_PASSING_HOOKS = tuple(
    f"_{stage}_forward{suffix}_hooks"
    for stage in (
        "propagate",
        "message",
        "aggregate",
        "message_and_aggregate",
        "edge_update",
    )
    for suffix in ("", "_pre")
)
_METHODS = ("forward", "message", "aggregate", "update", "edge_update", "__norm__")
_CONV_HOOKS = _MODULE_HOOKS + _MESSAGE_PASSING_HOOKS


def is_func_transform_active() -> bool:
    """Return whether ``torch.func`` or forward-mode differentiation is running."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_tracing() -> bool:
    """Return whether a compiler, an exporter or a dispatch mode observes operators."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def is_strict_tracing() -> bool:
    """While tracing, return whether every operator must be part of the trace."""
    return torch.compiler.is_dynamo_compiling() or not torch.compiler.is_exporting()


def is_exporting() -> bool:
    """Return whether ``torch.export`` or ``torch.jit.trace`` is running."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    return torch._C._is_tracing()


@contextlib.contextmanager
def suspend_tracing() -> Iterator[None]:
    """Compute plain tensors, even inside ``torch.export`` or ``torch.func``."""
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C._DisableFuncTorch(),
    ):
        yield


def leave_inference_mode() -> contextlib.AbstractContextManager[None]:
    """Return a context whose new tensors a later call may use with gradients."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(False)


def is_vectorized_gradient(grad: Tensor) -> bool:
    """Return whether ``grad`` is batched by ``jacobian(vectorize=True)``."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def needs_differentiable_backward(grad: Tensor) -> bool:
    """Return whether a backward pass must use torch operators instead of a kernel."""
    return (
        torch.is_grad_enabled()
        or is_func_transform_active()
        or is_vectorized_gradient(grad)
    )


def get_version(tensor: Tensor) -> int:
    """Return the number of in-place changes, which inference tensors do not count."""
    if tensor.is_inference():
        return 0
    return tensor._version


def is_dtensor(value: object) -> bool:
    """Test for a ``DTensor`` without ``torch.distributed``, which some builds lack."""
    return type(value).__name__ == "DTensor"


class _DLPackExporter:
    """Skips the checks of ``Tensor.__dlpack__``, which triple the time of a view."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: object) -> object:
        return torch._C._to_dlpack_versioned(self.tensor)


def to_array(tensor: Tensor) -> np.ndarray:
    """Return a view of a CPU tensor.

    ``Tensor.numpy`` would make the storage non-resizable, and FSDP2 and PyG's
    reversible blocks free a tensor by resizing its storage.
    """
    return np.from_dlpack(_DLPackExporter(tensor))  # type: ignore[arg-type]


def find_openmp_parallel() -> Callable[..., None] | None:
    """Return the function that starts a parallel region on torch's OpenMP threads."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


class ConstantsModule(Module):
    """A module with constant tensors that follow ``to``, but are not buffers.

    ``DistributedDataParallel`` would broadcast buffers at every step.
    """

    def _convert_constants(self, convert: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with torch.inference_mode(False):
            self._convert_constants(fn)
        return super()._apply(fn, recurse)


def get_tensor_dicts(module: Module) -> tuple[dict[Any, Any], ...]:
    """Return the mutable dictionaries of a module's own parameters and buffers.

    ``torch.func.functional_call`` does not restore a module that is registered twice.
    """
    return module._parameters, module._buffers


def has_hooks(module: Module) -> bool:
    """Return whether a module has forward, backward or message passing hooks."""
    names = _CONV_HOOKS if isinstance(module, MessagePassing) else _MODULE_HOOKS
    return any(map(module.__dict__.__getitem__, names))


def has_overridden_methods(module: Module) -> bool:
    """Return whether the instance replaces a method that computes its output."""
    state = module.__dict__
    if any(map(state.__contains__, _METHODS)):
        return True
    if "propagate" not in state:
        return False
    # PyG itself assigns propagate when an explanation starts or ends.
    function = getattr(module.propagate, "__func__", None)
    return function is not getattr(type(module), "_jinja_propagate", module)


def is_unmodified(module: Module) -> bool:
    return not has_hooks(module) and not has_overridden_methods(module)


def is_compiled_module(module: Module) -> bool:
    """Return whether ``module`` is the wrapper that ``torch.compile`` returns."""
    return "_orig_mod" in module._modules


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail if a boolean scalar is false, without waiting for the device."""
    torch._assert_async(condition, message)


def check_tensor(condition: Tensor, message: str, may_synchronize: bool) -> None:
    """Raise a ``ValueError`` if a boolean scalar is false.

    Where the host must not read the scalar, the device checks it instead.
    """
    if is_tracing():
        assert_on_device(condition, message)
        return
    if is_func_transform_active():  # the condition holds for all samples of a vmap
        with suspend_tracing():
            condition = torch.func.debug_unwrap(condition).all()
    if condition.is_meta or not (condition.is_cpu or may_synchronize):
        assert_on_device(condition, message)
    elif not condition:
        raise ValueError(message)


def reset_attention(module: Module) -> None:
    """Reset each ``MultiheadAttention``, which has no ``reset_parameters``."""
    for submodule in module.modules():
        if isinstance(submodule, torch.nn.MultiheadAttention):
            submodule._reset_parameters()


def initialize_lazy_linear(linear: Any, x: Tensor) -> None:
    """Give a lazy ``torch_geometric.nn.Linear`` its shape, as its first call would."""
    if "_hook" in linear.__dict__:
        linear.initialize_parameters(linear, (x,))


def get_edge_mask(conv: MessagePassing) -> Tensor | None:
    """Return the scale that a running ``Explainer`` gives each edge's message."""
    if not conv._explain or conv._edge_mask is None:
        return None
    if conv._apply_sigmoid:
        return conv._edge_mask.sigmoid()
    return conv._edge_mask


@contextlib.contextmanager
def override_edge_mask(conv: Module, mask: Tensor, is_loop: Tensor) -> Iterator[None]:
    """Replace the ``Explainer``'s edge mask on a conv and on its submodules."""
    overrides = {"_edge_mask": mask, "_loop_mask": ~is_loop, "_apply_sigmoid": False}
    # Write to __dict__, since the Explainer may register its mask as a parameter.
    states = [vars(m) for m in conv.modules() if getattr(m, "explain", False)]
    originals = [{key: s[key] for key in overrides if key in s} for s in states]
    try:
        for state in states:
            state.update(overrides)
        yield
    finally:
        for state, original in zip(states, originals, strict=True):
            for key in overrides:
                del state[key]
            state.update(original)


def get_uncoalesced_indices(matrix: Tensor) -> Tensor:
    """Return the indices ``[2, nnz]`` of a sparse matrix, in storage order."""
    return matrix.to_sparse_coo()._indices()


def get_collated_slices(batch: Batch, key: str) -> Tensor:
    """Return the offsets at which ``batch[key]`` is split into its examples."""
    return batch._slice_dict[key]


def copy_collated_attributes(
    source: Batch, target: Batch, keys: Collection[str]
) -> None:
    """Copy attributes between batches, with the metadata that separates them again."""
    target.update({key: source[key] for key in keys})
    for name in ("_slice_dict", "_inc_dict"):
        if hasattr(target, name):  # shallow copies share the dictionary, so replace it
            added = {key: getattr(source, name)[key] for key in keys}
            setattr(target, name, getattr(target, name) | added)
