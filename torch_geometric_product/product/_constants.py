"""Copies and moves the constant tensors of a graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_geometric_product._compat import leave_inference_mode
from torch_geometric_product._graph_io import is_learnable
from torch_geometric_product._validation import validate_edge_weight


def copy_constant[T: (Tensor, Tensor | None)](tensor: T) -> T:
    """Copy a tensor unless it is learnable. The copy is no inference tensor."""
    if tensor is None or is_learnable(tensor):
        return tensor
    with leave_inference_mode():
        return tensor.clone(memory_format=torch.contiguous_format)


def convert_constant[T: (Tensor, Tensor | None)](
    tensor: T, convert: Callable[[Tensor], Tensor], keep_precision: bool = False
) -> T:
    """Give a tensor the device and dtype that ``Module.to`` gives a parameter.

    The values survive ``to_empty``. With ``keep_precision`` the dtype never narrows,
    since weights may overflow or underflow, except to the float32 that MPS needs.
    """
    if tensor is None:
        return None
    device = convert(tensor.new_empty(0, dtype=torch.bool)).device
    if device.type == "mps" and tensor.dtype == torch.float64:
        tensor = tensor.float()
        validate_edge_weight(tensor.flatten(), tensor.numel(), "a factor in float32")
    if tensor.numel() == 0:  # it may leave the meta device
        return convert(tensor)
    dtype = convert(tensor.new_empty(0)).dtype
    if keep_precision and dtype.itemsize < tensor.itemsize:
        dtype = tensor.dtype
    return tensor.to(device, dtype)
