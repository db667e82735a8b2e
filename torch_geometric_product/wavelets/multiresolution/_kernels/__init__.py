"""Kernels of the multiresolution fit."""
# ruff: noqa: F401

from torch_geometric_product.wavelets.multiresolution._kernels.coarsening import (
    Accumulator,
    StageWorkspace,
    aggregate_matrix,
    apply_stages,
    find_targets,
    traverse_components,
)
from torch_geometric_product.wavelets.multiresolution._kernels.givens import (
    LearningState,
    learn_angles,
    multiply_probes,
    solve_constraints,
)
