"""An ``AnisotropicConv`` of a sparse signal on two factors, at queried cells only.

With X as a sparse matrix, term (a, b) of the filter is ``P_a(S₁) X P_b(S₂)ᵀ``. Its
entry (u, i) needs only row u of ``P_a(S₁)``, row i of ``P_b(S₂)``, and the entries of X
in the rows that u reaches.
"""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, vstack
from torch import Tensor
from torch_geometric.lazy_loader import LazyLoader

from torch_geometric_product import ops
from torch_geometric_product._compat import is_unmodified, to_array
from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.ops.polynomial_filter.schedule import (
    Schedule,
    build_schedule,
)
from torch_geometric_product.product import NearProductGraph, ProductGraph
from torch_geometric_product.product.adjacency import SparseAdjacency
from torch_geometric_product.product.dilation import to_scipy

if TYPE_CHECKING:
    from torch_geometric_product.models import _kernels as kernels
else:  # importing numba is slow
    kernels = LazyLoader("kernels", globals(), f"{__package__}._kernels")

_BLOCK_ENTRIES = 2**25  # of the polynomials' rows that are held at once
_ROW_ENTRY_OPERATIONS = 20  # multiplications that take as long as building one entry


class _Axis(NamedTuple):
    """The polynomials of one factor.

    Attributes:
        size: The number of nodes.
        shifts: The matrix of each variable: the factor's, and its reverse if needed.
        schedule: Its ``expand`` steps compute the polynomials, its sources.
    """

    size: int
    shifts: list[csr_array]
    dilation: int
    schedule: Schedule

    def count_polynomials(self) -> int:
        return 1 + len(self.schedule.expand)

    def count_reachable(self) -> np.ndarray:
        """Return, for each row, a bound on its entries in all the polynomials."""
        patterns = [shift.astype(bool) for shift in self.shifts]
        counts = [np.ones(self.size)]
        total = np.ones(self.size)
        for step in self.schedule.expand:
            walks = counts[step.source]
            for _ in range(self.dilation):
                walks = np.minimum(patterns[step.variable] @ walks, self.size)
                total += walks
            counts.append(walks)
        return np.minimum(total, self.size * self.count_polynomials())

    def compute_rows(self, rows: np.ndarray, dtype: np.dtype) -> csr_array:
        """Return these rows of each polynomial, grouped by row."""
        polynomials = [eye_array(self.size, dtype=dtype, format="csr")[rows]]
        for step in self.schedule.expand:
            term = polynomials[step.source]
            for _ in range(self.dilation):
                term = term @ self.shifts[step.variable]
            term.data *= step.scale
            if step.sub >= 0:
                term = term - polynomials[step.sub]
            polynomials.append(term)
        order = np.arange(len(polynomials) * len(rows)).reshape(len(polynomials), -1)
        return vstack(polynomials, format="csr")[order.T.ravel()]


def can_sample(conv: AnisotropicConv, graph: ProductGraph) -> bool:
    """Return whether the filter is separable and unmodified, on constant edge lists."""
    sizes = tuple(factor.num_nodes for factor in graph.factors)
    return not (
        type(conv) is not AnisotropicConv
        or not is_unmodified(conv)
        or (sizes, conv.num_factors) != (graph.shape, 2)  # the layer reports this
        or conv.isotropic
        or conv.off_axis
        or isinstance(graph, NearProductGraph)
        or any(factor.learnable or factor.is_dense for factor in graph.factors)
    )


class SampledFilter:
    """The filter at the cells ``query [2, num_queries]``. It runs on the CPU."""

    def __init__(self, conv: AnisotropicConv, graph: ProductGraph) -> None:
        self.conv = conv
        self.axes = [_read_axis(conv, graph, axis) for axis in (0, 1)]
        self.reach = [axis.count_reachable() for axis in self.axes]

    def count_operations(self, entry_count: int, query: Tensor) -> float:
        """Estimate the multiplications for a signal with ``entry_count`` entries."""
        pairs = to_array(query)
        left, right = self._count_row_entries(self._mask_rows(pairs))
        products = left * entry_count / self.axes[0].size
        products += self.reach[1].take(pairs[1]).sum()
        return products + _ROW_ENTRY_OPERATIONS * (left + right)

    def __call__(self, index: Tensor, value: Tensor, query: Tensor) -> Tensor:
        """Filter the signal that has the constant ``value [nnz, 2]`` at ``index``."""
        conv = self.conv
        value = value.cpu().to(ops.get_accumulator_dtype(value.dtype))
        size = max(axis.size for axis in self.axes)
        signal = kernels.sort_signal(index.cpu(), to_array(value), size)
        terms = torch.from_numpy(self._sample_terms(signal, to_array(query.cpu())))
        left, right = ([source for source, _ in a.schedule.terms] for a in self.axes)
        weight = conv.weight.new_zeros(*terms.shape[1:], conv.out_channels)
        weight[right, left] = conv.weight
        features = terms.flatten(1).to(weight)
        return torch.nn.functional.linear(features, weight.flatten(0, 2).t(), conv.bias)

    def _mask_rows(self, query: np.ndarray) -> list[np.ndarray]:
        """Return a mask of each factor's queried rows."""
        pairs = zip(query, self.axes, strict=True)
        return [np.bincount(index, minlength=axis.size) > 0 for index, axis in pairs]

    def _count_row_entries(self, masks: list[np.ndarray]) -> list[float]:
        """Return, for each factor, a bound on the entries of the masked rows."""
        return [
            reach[mask].sum() for reach, mask in zip(self.reach, masks, strict=True)
        ]

    def _sample_terms(self, signal: Any, query: np.ndarray) -> np.ndarray:
        """Halve the queries until their rows of the polynomials fit in a block."""
        masks = self._mask_rows(query)
        left, right = self._count_row_entries(masks)
        rows = [np.flatnonzero(mask) for mask in masks]
        ranks = np.stack([(masks[i].cumsum() - 1).take(query[i]) for i in (0, 1)])
        side = int(right > left)
        if left + right > _BLOCK_ENTRIES and len(rows[side]) > 1:
            is_first = ranks[side] < len(rows[side]) // 2
            first = self._sample_terms(signal, query[:, is_first])
            terms = np.empty((query.shape[1], *first.shape[1:]), first.dtype)
            terms[is_first] = first
            terms[~is_first] = self._sample_terms(signal, query[:, ~is_first])
            return terms
        return kernels.sample_terms(
            self.axes[0].compute_rows(rows[0], signal.value.dtype),
            self.axes[1].compute_rows(rows[1], signal.value.dtype),
            signal=signal,
            query=torch.from_numpy(ranks),
            counts=[axis.count_polynomials() for axis in self.axes],
        )


def _read_axis(conv: AnisotropicConv, graph: ProductGraph, axis: int) -> _Axis:
    adjacency = graph[axis]._get_adjacency()
    assert isinstance(adjacency, SparseAdjacency)
    conv._check_stability(adjacency, axis)
    dtype = ops.get_accumulator_dtype(conv.weight.dtype)
    variables = []
    shifts = []
    for variable, (factor, normalization) in enumerate(conv._variables):
        if factor == axis:
            variables.append(variable)
            build = functools.partial(to_scipy, adjacency, normalization, dtype)
            key = "scipy", normalization, dtype
            shifts.append(adjacency.cache.get_or_compute(key, build))
    # The layer sets the dims of its polynomial in each call, and a schedule reads none.
    polynomial = conv._polynomial._replace(dims=conv._polynomial.factors)
    polynomial = polynomial.select_variables(variables)
    return _Axis(
        size=adjacency.num_nodes,
        shifts=shifts,
        dilation=conv.dilation[axis],
        schedule=build_schedule(polynomial, outer_count=len(variables)),
    )
