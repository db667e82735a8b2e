"""The wavelets of a graph, as a fit returns them and as an explicit matrix."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_geometric_product import ops
from torch_geometric_product._compat import to_array
from torch_geometric_product._migrations.wavelets import FactorBasis  # noqa: F401
from torch_geometric_product._spectral_basis import validate_entry_count
from torch_geometric_product.mmf.matrix import sparse

MAX_WAVELET_ENTRIES = 500_000_000  # of stored blocks

# Versions of the stored format.
PAPER_VERSION = 1
MULTIRESOLUTION_VERSION = 2


class Wavelets(NamedTuple):
    """The result of a fit, which a ``Data`` or a state dict stores."""

    blocks: ops.Blocks  # W
    frequency: ndarray  # diag(Wᵀ L W)
    level: ndarray  # int32: 1 is the finest, and a graph's fathers have its maximum
    version: int


def build_kronecker_product(axes: Sequence[ops.Blocks]) -> sparse.csr_array:
    """Return W of the product of ``axes``, as an explicit matrix."""
    factors = []
    for blocks in axes:
        dtype = to_array(blocks.weight).dtype
        identity = sparse.eye_array(blocks.size, dtype=dtype, format="csr")
        factors.append(list(blocks.iterate_stage_matrices()) or [identity])
    validate_entry_count(math.prod(map(_bound_entry_count, factors)))
    kron = functools.partial(sparse.kron, format="csr")
    return functools.reduce(kron, map(_multiply_matrices, factors))


def _multiply_matrices(matrices: list[sparse.csr_array]) -> sparse.csr_array:
    """Multiply as a balanced tree, so that few of the products have filled in."""
    if not (half := len(matrices) // 2):
        return matrices[0]
    return _multiply_matrices(matrices[:half]) @ _multiply_matrices(matrices[half:])


def _bound_entry_count(stages: list[sparse.csr_array]) -> int:
    """A wavelet's support is at most the sum of its parts', and its component."""
    patterns = [(matrix != 0).astype(float) for matrix in stages]
    label = sparse.csgraph.connected_components(sum(patterns), directed=False)[1]
    support = np.ones(len(label))
    limit = np.bincount(label)[label]
    for pattern in patterns:
        support = np.minimum(support @ pattern, limit)
    return int(support.sum())
