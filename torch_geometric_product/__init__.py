"""Product-graph convolutions, Cartesian factorization and MMF wavelets for PyG."""

from torch_geometric_product.factorization import factorize
from torch_geometric_product.fourier import FourierBasis
from torch_geometric_product.mmf import fit_mmf
from torch_geometric_product.ops import use_backend
from torch_geometric_product.product import (
    AdaptiveFactor,
    Factor,
    NearProductGraph,
    ProductBatch,
    ProductGraph,
)
from torch_geometric_product.wavelets import WaveletBasis

__all__ = [
    "AdaptiveFactor",
    "Factor",
    "FourierBasis",
    "NearProductGraph",
    "ProductBatch",
    "ProductGraph",
    "WaveletBasis",
    "factorize",
    "fit_mmf",
    "use_backend",
]
