"""Selects the rotations of the multiresolution fit, one level at a time.

At each level, stages of Jacobi rotations decouple rough coordinates from smooth
ones. The rougher half of each component is then eliminated as mother wavelets. One
constraint rotation for each mother moves its entry of the Laplacian's null vector to a
coarse coordinate, its target, which gives the mother an exact vanishing moment.
"""

import numpy as np
from numpy import ndarray

from torch_geometric_product._array_graph.csr import CSR
from torch_geometric_product.wavelets.multiresolution._lazy import kernels
from torch_geometric_product.wavelets.multiresolution.givens import GivensSequence

MAX_CORE_SIZE = 512  # of each component
_CORE_FRACTION = 0.25  # of the entries, at most
_STAGES_PER_LEVEL = 64
_QUOTA_DECAY = 0.66  # the ratio between the rotation counts of consecutive levels
_PRUNE_TOLERANCE = 1.5e-3  # of |Hᵢⱼ| / √(Hᵢᵢ Hⱼⱼ)
_PRUNE_DECAY = 0.8  # of the tolerance, at each of the first levels
_CHAIN_LENGTH = 40  # more constraints on one target are reduced as a tree


class _CoarseLaplacian:
    """The pruned block of Wᵀ L W on the coordinates that are not yet eliminated."""

    def __init__(
        self, matrix: CSR, *, diagonal: ndarray, null: ndarray, rotation_capacity: int
    ) -> None:
        self.matrix = matrix
        self.diagonal = diagonal.copy()
        self.null = null.copy()
        self.nodes = np.arange(len(null))
        self.givens = GivensSequence.allocate(rotation_capacity)
        self.rotation_count = 0

    def decouple(self, quota: int, tolerance: float) -> int:
        """Apply up to ``quota`` Jacobi rotations, and return their count."""
        size = len(self.nodes)
        first = self.rotation_count
        capacity = self.matrix.row_ptr[-1] + 16 * size
        stage_limit = _STAGES_PER_LEVEL
        while stage_limit:
            capacity *= 4
            self.matrix = _copy_matrix(self.matrix, capacity)
            self.rotation_count, stage_limit = kernels.coarsening.apply_stages(
                self.matrix,
                self.diagonal,
                self.null,
                self.nodes,
                self.givens,
                offset=self.rotation_count,
                end=first + quota,
                stage_limit=stage_limit,
                tolerance=tolerance,
                workspace=kernels.coarsening.StageWorkspace.allocate(size, capacity),
            )
        return self.rotation_count - first

    def constrain(self, component: ndarray, coarse_count: ndarray) -> ndarray:
        """Choose the mothers, add their constraints, and return every row's target.

        Each component keeps ``coarse_count`` rows, which are their own targets.
        """
        size = len(self.nodes)
        magnitude = np.abs(self.null)
        first = component.searchsorted(component)
        priority = self.diagonal.copy()
        priority[np.lexsort((-magnitude, component))[first]] = -np.inf
        order = np.lexsort((priority, component))
        mothers = order[np.arange(size) - first >= coarse_count]
        mothers = mothers[np.argsort(-magnitude[mothers])]
        coarse_magnitude = magnitude.copy()
        coarse_magnitude[mothers] = -1.0
        # The default targets are spread over the largest quarter of the null vector.
        offset = first[mothers] + mothers % -(coarse_count[mothers] // -4)
        targets = np.lexsort((-coarse_magnitude, component))[offset]
        capacity = np.full(size, _CHAIN_LENGTH)
        kernels.coarsening.find_targets(
            self.matrix, mothers, magnitude, coarse_magnitude, capacity, targets
        )
        added = slice(self.rotation_count, self.rotation_count + len(mothers))
        self.givens.pairs[added] = self.nodes[_order_constraints(mothers, targets)]
        self.givens.is_constraint[added] = True
        self.rotation_count = added.stop
        target = np.arange(size)
        target[mothers] = targets
        return target

    def coarsen(self, target: ndarray, is_kept: ndarray) -> None:
        """Aggregate each coordinate into its target, and keep only ``is_kept``."""
        size = len(target)
        kept = is_kept.nonzero()[0]
        norm = np.copysign(np.bincount(target, self.null**2, size) ** 0.5, self.null)
        divisor = norm[target]
        weight = np.divide(self.null, divisor, out=1.0 * is_kept, where=divisor != 0)
        new_index = np.full(size, size)
        new_index[kept] = np.arange(len(kept))
        self.matrix, self.diagonal = aggregate_matrix(
            self.matrix, target=new_index[target], weight=weight, size=len(kept)
        )
        self.null = norm[kept]
        self.nodes = self.nodes[kept]


def select_rotations(
    matrix: CSR,
    *,
    diagonal: ndarray,
    null: ndarray,
    component: ndarray,
    entries_per_node: int,
) -> tuple[GivensSequence, ndarray, ndarray]:
    """Select rotations for a Laplacian whose nodes are sorted by ``component``.

    Also returns the mask of the mothers, and their frequencies in the pruned matrices.
    """
    n = len(null)
    size = np.bincount(component)
    depth = np.zeros(len(size), int)
    core_limit = np.minimum(
        np.sqrt(_CORE_FRACTION * entries_per_node * size), MAX_CORE_SIZE
    )
    is_large = size > min(entries_per_node, MAX_CORE_SIZE)
    depth[is_large] = np.ceil(np.log2(size / core_limit))[is_large]
    core_size = -(size // -(2**depth))
    # A rotation has 4 entries. Each mother needs a constraint, and the core is dense.
    unused = entries_per_node * size - core_size**2 - 4 * (size - core_size)
    budget = int(unused[is_large].sum()) // 4
    level_count = int(depth.max())
    coarse = _CoarseLaplacian(
        matrix, diagonal=diagonal, null=null, rotation_capacity=n + budget
    )
    is_mother = np.zeros(n, bool)
    frequency = diagonal.copy()
    if level_count and not is_large.all():
        coarse.coarsen(coarse.nodes, is_large[component])
    for level in range(1, level_count + 1):
        fraction = (1 - _QUOTA_DECAY) / (1 - _QUOTA_DECAY ** (level_count - level + 1))
        tolerance = _PRUNE_TOLERANCE * _PRUNE_DECAY ** min(level - 1, 3)
        budget -= coarse.decouple(int(fraction * budget), tolerance)
        label = component[coarse.nodes]
        target = coarse.constrain(label, -(size // -(2**level))[label])
        is_coarse = target == np.arange(len(target))
        is_mother[coarse.nodes] = ~is_coarse
        frequency[coarse.nodes] = coarse.diagonal
        if level < level_count:
            coarse.coarsen(target, is_coarse & (depth[label] > level))
    givens = GivensSequence(
        *(array[: coarse.rotation_count] for array in coarse.givens)
    )
    return givens, is_mother, np.maximum(frequency, 0)


def aggregate_matrix(
    matrix: CSR, *, target: ndarray, weight: ndarray, size: int
) -> tuple[CSR, ndarray]:
    """Return Pᵀ ``matrix`` P and its diagonal, where P[i, target[i]] = weight[i].

    P has ``size`` columns, so the rows whose ``target`` is larger are dropped.
    """
    out = kernels.coarsening.allocate_matrix(size, matrix.row_ptr[-1])
    diagonal = np.empty(size)
    order = target.argsort(kind="stable")
    row = kernels.coarsening.Accumulator.allocate(size)
    kernels.coarsening.aggregate_matrix(
        matrix, target, weight, order, row, out, diagonal
    )
    nnz = out.row_ptr[-1]
    return CSR(out.row_ptr, out.col[:nnz], out.value[:nnz]), diagonal


def _copy_matrix(matrix: CSR, capacity: int) -> CSR:
    """Return a copy that has space for ``capacity`` entries."""
    out = kernels.coarsening.allocate_matrix(len(matrix.row_ptr) - 1, capacity)
    nnz = matrix.row_ptr[-1]
    out.row_ptr[:] = matrix.row_ptr
    out.col[:nnz] = matrix.col[:nnz]
    out.value[:nnz] = matrix.value[:nnz]
    return out


def _order_constraints(mothers: ndarray, targets: ndarray) -> ndarray:
    """Return pairs that move each mother's null entry to its target, in few stages.

    The rotations of one target are sequential, so the mothers of a hub are first merged
    as a tree. ``mothers`` is sorted by decreasing entry, so the smaller entry moves.
    """
    order = targets.argsort(kind="stable")
    pairs = np.array([mothers, targets]).T[order]
    rounds = []
    while (count := np.bincount(pairs[:, 1])).max() > _CHAIN_LENGTH:
        mothers, targets = pairs.T
        rank = np.arange(len(pairs)) - targets.searchsorted(targets)
        kept_count = np.maximum(count - count // 2, _CHAIN_LENGTH)[targets]
        merged = np.flatnonzero(rank >= kept_count)
        rounds.append(mothers[np.array([merged, merged - kept_count[merged]]).T])
        pairs = np.delete(pairs, merged, axis=0)
    return np.concatenate([*rounds, pairs])
