"""The interface that each backend implements, and the choice of a backend."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torch_geometric_product._compat import is_exporting
from torch_geometric_product._validation import validate_choice

if TYPE_CHECKING:
    from torch_geometric_product.ops.block_matmul.blocks import Blocks
    from torch_geometric_product.ops.matrix import CSRMatrix, CSRPattern
    from torch_geometric_product.ops.polynomial_filter.schedule import (
        BasisTerms,
        FilterPlanner,
    )


class SpmmKernel(Protocol):
    def __call__(
        self,
        matrix: CSRMatrix,
        x: Tensor,
        out: Tensor,
        *,
        scale: float = 1,
        accumulate: bool = False,
        sub: Tensor | None = None,
    ) -> None: ...


class Backend(NamedTuple):
    """The kernels of one backend. None of them is differentiable.

    Signals are contiguous. Matrices act on the middle dimension of a signal of shape
    ``[outer_size, n, width]``.

    Attributes:
        name: The name that :func:`use_backend` takes.
        new_empty: Like ``Tensor.new_empty``.
        build_csr: ``(row, col, n)`` gives the pattern of these entries.
        spmm: Writes ``scale * matrix @ x - sub`` to ``out``, or accumulates it there.
        sddmm: ``(pattern, left, right)`` gives ``<left[:, i], right[:, j]>`` for each
            entry (i, j), in the order of the values.
        pack_terms: Returns the terms in the form that the next two kernels read.
        project_channels: ``(terms, weight, bias, out)`` writes ``Σₛ terms[s] @
            weight[s, t]`` to each ``out[t]``, and adds ``bias`` to ``out[0]``.
        gram: ``(left, right)`` gives ``left[s]ᵀ @ right[t]``, in the order
            ``[s, in, t, out]``.
        prepare_blocks: ``(blocks, device)`` gives the operands of the block product.
            Without it, they are the tensors of ``blocks``.
        block_matmul: ``(operands, x, transpose)`` gives ``W x`` or ``Wᵀ x``. Without
            it, the operands are a few merged matrices.
        scale_rows: ``(gain, x, other)`` applies a ``KnotGain`` without building it.
        plan_filter: Returns a single kernel for a whole polynomial filter, or ``None``
            if it has none for this input.
    """

    name: str
    new_empty: Callable[[Tensor, tuple[int, ...]], Tensor]
    build_csr: Callable[[Tensor, Tensor, int], CSRPattern]
    spmm: SpmmKernel
    sddmm: Callable[[CSRPattern, Tensor, Tensor], Tensor]
    pack_terms: Callable[[BasisTerms], BasisTerms]
    project_channels: Callable[[BasisTerms, Tensor, Tensor | None, BasisTerms], None]
    gram: Callable[[BasisTerms, BasisTerms], Tensor]
    prepare_blocks: Callable[[Blocks, torch.device], Any] | None = None
    block_matmul: Callable[[Any, Tensor, bool], Tensor] | None = None
    scale_rows: Callable[..., tuple[Tensor, Tensor]] | None = None
    plan_filter: FilterPlanner | None = None


_lock = threading.Lock()
_open_blocks: dict[object, str | None] = {}
_selected_name: str | None = None


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run the layers, on all threads, with this backend.

    If several blocks are open, the one that was entered last applies.

    Args:
        name: ``"torch"`` uses standard torch operators, and applies to any device.
            ``"numba"`` applies to CPU tensors, and ``"triton"`` to CUDA tensors.
            ``None`` is the default: numba on a CPU, and ``"torch"`` elsewhere.

    Example:
        >>> with use_backend("torch"):
        ...     get_backend(torch.zeros(1)).name
        'torch'
    """
    global _selected_name
    validate_choice(name, "name", (None, "numba", "torch", "triton"))
    with _lock:
        _selected_name = _open_blocks[key := object()] = name
    try:
        yield
    finally:
        with _lock:
            del _open_blocks[key]
            _selected_name = next(reversed(_open_blocks.values()), None)


def get_backend(tensor: Tensor) -> Backend:
    """Return the backend for a tensor. An exported program uses only ``"torch"``."""
    name = "numba" if tensor.is_cpu else "torch"
    if _selected_name == "torch" or is_exporting():
        name = "torch"
    elif _selected_name == "triton":
        is_interpreted = tensor.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"
        if tensor.is_cuda or is_interpreted:
            name = "triton"
    return load_backend(name)


def get_output_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that a linear layer would return."""
    if x.dtype == torch.float64 or x.is_meta:
        return x.dtype
    device_type = "cpu" if x.is_cpu else x.device.type  # which is slower
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context in which operators on this tensor's device keep their dtypes."""
    device_type = "cpu" if tensor.is_meta else tensor.device.type
    return torch.autocast(device_type, enabled=False)


@torch.compiler.assume_constant_result
def load_backend(name: str) -> Backend:
    """Return the backend with this name, whichever one is selected."""
    return _LOADERS[name]()


@functools.cache
def _load_torch() -> Backend:
    from torch_geometric_product.ops.block_matmul import _torch as block_kernels
    from torch_geometric_product.ops.polynomial_filter import _torch as filter_kernels
    from torch_geometric_product.ops.spmm import _torch as spmm_kernels

    return Backend(
        name="torch",
        new_empty=Tensor.new_empty,
        build_csr=spmm_kernels.build_csr,
        spmm=spmm_kernels.spmm,
        sddmm=spmm_kernels.sddmm,
        pack_terms=filter_kernels.pack_terms,
        project_channels=filter_kernels.project_channels,
        gram=filter_kernels.gram,
        prepare_blocks=block_kernels.merge_stages,
    )


@functools.cache
def _load_numba() -> Backend:
    from torch_geometric_product._jit.parallel import allocate_tensor
    from torch_geometric_product.ops.block_matmul import _numba as block_kernels
    from torch_geometric_product.ops.knot_gain import _numba as gain_kernels
    from torch_geometric_product.ops.polynomial_filter import _numba as filter_kernels
    from torch_geometric_product.ops.spmm import _numba as spmm_kernels

    return Backend(
        name="numba",
        new_empty=allocate_tensor,
        build_csr=spmm_kernels.build_csr,
        spmm=spmm_kernels.spmm,
        sddmm=spmm_kernels.sddmm,
        pack_terms=lambda terms: terms,
        project_channels=filter_kernels.project_channels,
        gram=filter_kernels.gram,
        block_matmul=block_kernels.block_matmul,
        scale_rows=gain_kernels.scale_rows,
        plan_filter=filter_kernels.plan_filter,
    )


@functools.cache
def _load_triton() -> Backend:
    from torch_geometric_product.ops.block_matmul import _triton as block_kernels
    from torch_geometric_product.ops.polynomial_filter import _triton as filter_kernels
    from torch_geometric_product.ops.spmm import _triton as spmm_kernels

    return _load_torch()._replace(
        name="triton",
        spmm=spmm_kernels.spmm,
        sddmm=spmm_kernels.sddmm,
        pack_terms=filter_kernels.pack_terms,
        project_channels=filter_kernels.project_channels,
        gram=filter_kernels.gram,
        prepare_blocks=block_kernels.prepare_blocks,
        block_matmul=block_kernels.block_matmul,
    )


_LOADERS = {"numba": _load_numba, "torch": _load_torch, "triton": _load_triton}
