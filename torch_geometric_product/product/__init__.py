"""Cartesian products of graphs, stored as their factors."""

import torch

from torch_geometric_product.product.adaptive import AdaptiveFactor
from torch_geometric_product.product.batch import ProductBatch
from torch_geometric_product.product.coarse import CoarseFactor
from torch_geometric_product.product.factor import AnyLengthPath, Factor
from torch_geometric_product.product.graph import ProductGraph
from torch_geometric_product.product.near import InducedFactor, NearProductGraph

# A checkpoint may hold graphs, as Lightning's hyperparameters do.
torch.serialization.add_safe_globals(
    [
        AdaptiveFactor,
        AnyLengthPath,
        CoarseFactor,
        Factor,
        (InducedFactor, f"{__name__}.near.InducedFactor"),
        NearProductGraph,
        ProductGraph,
    ]
)

__all__ = [
    "AdaptiveFactor",
    "Factor",
    "NearProductGraph",
    "ProductBatch",
    "ProductGraph",
]
