"""A sequence module along one axis of a product."""

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn.inits import reset

from torch_geometric_product._compat import (
    is_func_transform_active,
    is_tracing,
    reset_attention,
)
from torch_geometric_product._serialization import Serializable
from torch_geometric_product.nn._norms import BATCH_NORMS

_MIXING_MESSAGE = (
    "module runs across the fibers instead of along them, so it would mix samples; "
    "make it treat its first dimension as the batch, as with batch_first=True"
)


class AxisModule(Serializable, Module):
    r"""Runs a torch module on each fiber of an axis, inside a :class:`ProductConv`.

    A fiber holds the nodes of one sample that differ only along that axis, such as one
    sensor's time series. The module reads a path or a cycle in the order of its edges,
    and any other factor in the order of its nodes. It is causal only if it is so
    itself, as a unidirectional ``GRU`` is.

    The first call runs the module a few more times in evaluation mode, and raises an
    error if one fiber affects another.

    Args:
        module: Maps ``[batch, n, channels]`` to ``[batch, n, out_channels]``. If it
            returns a tuple, the first item is used. A ``MultiheadAttention`` is called
            as self-attention.
        channels_first: Whether the module takes ``[batch, channels, n]`` instead, as
            ``Conv1d`` does.

    Example:
        >>> from torch_geometric_product import ProductGraph
        >>> from torch_geometric_product.nn import ProductConv
        >>> conv = ProductConv([AxisModule(torch.nn.GRU(3, 8, batch_first=True)), None])
        >>> conv(torch.randn(2, 12, 5, 3), ProductGraph.grid(12, 5)).shape
        torch.Size([2, 12, 5, 8])
    """

    _derived_names = ("_is_verified",)

    def __init__(self, module: Module, channels_first: bool = False) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise TypeError(f"module must be a torch.nn.Module, but is {module!r}")
        # A custom module may transpose for its submodules, so a call tests those.
        if _has_time_major_input(module) and _is_from_torch(module):
            raise ValueError(_MIXING_MESSAGE)
        self.module = module
        self.channels_first = bool(channels_first)
        self._derive_attributes()

    def _derive_attributes(self) -> None:
        self._is_verified = False

    def reset_parameters(self) -> None:
        reset(self.module)
        reset_attention(self.module)

    def forward(self, x: Tensor, dim: int) -> Tensor:
        """Run the module along dimension ``dim`` of ``x [..., channels]``."""
        node_dim = -1 if self.channels_first else -2
        by_fiber = x.movedim(dim, node_dim)
        fibers = by_fiber.flatten(0, -3)
        y = self._run_module(fibers)
        if (
            y.dim() != 3
            or y.size(0) != fibers.size(0)
            or y.size(node_dim) != x.size(dim)
        ):
            raise ValueError(
                f"the module of an AxisModule must keep the length {x.size(dim)} of "
                f"its axis, but maps shape {list(fibers.shape)} to {list(y.shape)}; "
                "pad its input, and use ProductPool to shorten an axis"
            )
        self._check_independence(fibers)
        return y.unflatten(0, by_fiber.shape[:-2]).movedim(node_dim, dim).contiguous()

    def _run_module(self, fibers: Tensor) -> Tensor:
        if isinstance(self.module, torch.nn.MultiheadAttention):
            y = self.module(fibers, fibers, fibers, need_weights=False)
        else:
            y = self.module(fibers)
        if isinstance(y, tuple):
            y = y[0]
        if not isinstance(y, Tensor):
            raise TypeError(
                "the module of an AxisModule must return a tensor, or a tuple that "
                f"starts with one, but returns a {type(y).__name__}"
            )
        return y

    def _check_independence(self, fibers: Tensor) -> None:
        """Raise an error if the output for one fiber depends on the other fibers."""
        if is_tracing() or is_func_transform_active() or fibers.is_meta:
            if _has_time_major_input(self.module) and not self._is_verified:
                raise ValueError(
                    "the module of an AxisModule has a submodule with "
                    "batch_first=False, which may run across the fibers; pass "
                    "batch_first=True to it, or call the layer once before tracing it"
                )
        elif not self._is_verified and fibers.numel():
            if self._mixes_fibers(fibers[:1]):
                raise ValueError(_MIXING_MESSAGE)
            self._is_verified = True

    @torch.no_grad()
    def _mixes_fibers(self, like: Tensor) -> bool:
        modes = {module: module.training for module in self.module.modules()}
        if any(isinstance(m, BATCH_NORMS) and m.running_mean is None for m in modes):
            return _has_time_major_input(self.module)  # the norm sees all fibers
        generator = torch.Generator().manual_seed(0)
        samples = torch.rand(5, *like.shape[1:], generator=generator, device="cpu")
        first = samples[:3].to(like)
        second = torch.stack([4 * samples[3], samples[1], 4 * samples[4]]).to(like)
        try:
            self.module.eval()
            outputs = [self._run_module(z)[1] for z in (first, first, second)]
        finally:
            for module, is_training in modes.items():
                module.training = is_training
        expected, repeated, actual = (y.float() for y in outputs)
        noise = (repeated - expected).abs().max()  # of a module that is always random
        tolerance = 4 * noise + 1e-4 * expected.abs().max()
        return bool((actual - expected).abs().max() > tolerance)

    def extra_repr(self) -> str:
        return f"channels_first={self.channels_first}"


def _has_time_major_input(module: Module) -> bool:
    return any(not getattr(m, "batch_first", True) for m in module.modules())


def _is_from_torch(module: Module) -> bool:
    return all(type(m).__module__.startswith("torch.nn.") for m in module.modules())
