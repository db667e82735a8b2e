"""An ``AnisotropicConv`` of a sparse signal on two factors, at queried cells only.

With X as a sparse matrix, term (a, b) of the filter is ``P_a(S₁) X P_b(S₂)ᵀ``. Its
entry (u, i) needs only row u of ``P_a(S₁)``, row i of ``P_b(S₂)``, and the entries of X
in the rows that u reaches.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, vstack
from torch import Tensor
from torch_geometric.lazy_loader import LazyLoader

from torch_geometric_product import ops
from torch_geometric_product._compat import is_unmodified
from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.product import Factor, NearProductGraph, ProductGraph
from torch_geometric_product.product.adjacency import SparseAdjacency
from torch_geometric_product.product.dilation import to_scipy
from torch_geometric_product.product.normalization import describe_shift

_kernels = LazyLoader("_kernels", globals(), "torch_geometric_product.models._kernels")

_BLOCK_ENTRIES = 2**25  # of the polynomials' rows that are held at once
_ROW_ENTRY_OPERATIONS = 20  # multiplications that take as long as building one entry


class _Axis(NamedTuple):
    """The shift of a factor, that of its reverse if needed, and their polynomials."""

    shifts: list[csr_array]
    degree: int
    dilation: int
    is_chebyshev: bool

    def count_reachable(self) -> np.ndarray:
        """Return, for each row, a bound on its entries in all the polynomials."""
        size = self.shifts[0].shape[0]
        total = np.ones(size)
        for shift in self.shifts:
            pattern, walks = shift.astype(bool), np.ones(size)
            for _ in range(self.degree * self.dilation):
                walks = np.minimum(pattern @ walks, size)
                total += walks
        return np.minimum(total, size * self.count_powers())

    def count_powers(self) -> int:
        return 1 + self.degree * len(self.shifts)

    def compute_rows(self, rows: np.ndarray) -> csr_array:
        """Return these rows of each polynomial, grouped by row.

        The powers are 0, 1, …, ``degree``, and for a reverse ``-degree``, …, -1.
        """
        first = self.shifts[0]
        identity = eye_array(first.shape[0], dtype=first.dtype, format="csr")[rows]
        polynomials = [identity]
        for sign, shift in zip((1, -1), self.shifts, strict=False):
            terms = [identity]
            for k in range(self.degree):
                term = terms[k]
                for _ in range(self.dilation):
                    term = term @ shift
                terms.append(
                    2 * term - terms[k - 1] if k and self.is_chebyshev else term
                )
            polynomials += terms[1:][::sign]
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
        self.conv, self.shape = conv, graph.shape
        self.axes = [_read_axis(conv, f, i) for i, f in enumerate(graph.factors)]
        self.reach = [axis.count_reachable() for axis in self.axes]

    def count_operations(self, entry_count: int, query: Tensor) -> float:
        """Estimate the multiplications for a signal with ``entry_count`` entries."""
        _, left, right = self._find_rows(query)
        products = left * entry_count / self.shape[0]
        products += self.reach[1].take(query[1].numpy()).sum()
        return products + _ROW_ENTRY_OPERATIONS * (left + right)

    def __call__(self, index: Tensor, value: Tensor, query: Tensor) -> Tensor:
        """Filter the signal that has the constant ``value [nnz, 2]`` at ``index``."""
        value = value.cpu().to(ops.get_accumulator_dtype(value.dtype))
        signal = _kernels.sort_signal(index.cpu(), value.numpy(), max(self.shape))
        terms = self._sample_terms(signal, query.cpu())
        conv, (a, b) = self.conv, torch.tensor(self.conv.powers).t()
        weight = conv.weight.new_zeros(*terms.shape[1:], conv.out_channels)
        weight[b, a] = conv.weight  # negative powers count from the end
        features = terms.flatten(1).to(weight)
        return torch.nn.functional.linear(features, weight.flatten(0, 2).t(), conv.bias)

    def _find_rows(self, query: Tensor) -> tuple[list[Tensor], float, float]:
        """Return each factor's queried rows as a mask, and bounds on their entries."""
        pairs = zip(query, self.shape, strict=True)
        masks = [index.bincount(minlength=size) > 0 for index, size in pairs]
        left, right = (self.reach[i][masks[i].numpy()].sum() for i in (0, 1))
        return masks, left, right

    def _sample_terms(self, signal: Any, query: Tensor) -> Tensor:
        """Halve the queries until their rows of the polynomials fit in a block."""
        masks, left, right = self._find_rows(query)
        rows = [mask.nonzero()[:, 0].numpy() for mask in masks]
        ranks = torch.stack([(masks[i].cumsum(0) - 1)[query[i]] for i in (0, 1)])
        side = int(right > left)
        if left + right > _BLOCK_ENTRIES and len(rows[side]) > 1:
            is_first = ranks[side] < len(rows[side]) // 2
            first = self._sample_terms(signal, query[:, is_first])
            terms = first.new_empty(query.size(1), *first.shape[1:])
            terms[is_first] = first
            terms[~is_first] = self._sample_terms(signal, query[:, ~is_first])
            return terms
        matrices = map(_Axis.compute_rows, self.axes, rows, strict=True)
        shape = *map(_Axis.count_powers, self.axes), *self.shape
        return torch.from_numpy(_kernels.sample_terms(*matrices, shape, signal, ranks))


def _read_axis(conv: AnisotropicConv, factor: Factor, axis: int) -> _Axis:
    adjacency = factor._get_adjacency()
    assert isinstance(adjacency, SparseAdjacency)
    conv._check_stability(adjacency, axis)
    dtype = ops.get_accumulator_dtype(conv.weight.dtype)

    def get_shift(reverse: bool) -> csr_array:
        normalization = describe_shift(conv.normalization[axis], reverse)
        return adjacency.cache.get_or_compute(
            ("scipy", normalization, dtype),
            lambda: to_scipy(adjacency, normalization, dtype),
        )

    shifts = [*map(get_shift, (False, True)[: 1 + conv.bidirectional[axis]])]
    is_chebyshev = conv.basis[axis] == "chebyshev"
    return _Axis(shifts, conv.degree[axis], conv.dilation[axis], is_chebyshev)
