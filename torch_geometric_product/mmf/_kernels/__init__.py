"""Kernels of ``fit_mmf``."""
# ruff: noqa: F401

from torch_geometric_product.mmf._kernels.gradient import (
    LANES,
    GradientWorkspace,
    Problem,
    compute_error,
)
from torch_geometric_product.mmf._kernels.lbfgs import LBFGSState, take_step
from torch_geometric_product.mmf._kernels.linalg import (
    fit_rotations,
    rotate_rows,
    rotate_vector,
    schedule_stages,
)
from torch_geometric_product.mmf._kernels.search import (
    SCORE_DECAY,
    SCORING_SIZE,
    PivotQueue,
    compute_partner_costs,
    eliminate_tuple,
    fill_stage,
    propose_tuples,
    select_sequentially,
)
from torch_geometric_product.mmf._kernels.workspace import ActiveArrays, SearchWorkspace
