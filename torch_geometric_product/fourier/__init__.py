"""The exact Fourier basis of a product graph."""

from torch_geometric_product.fourier.basis import FourierBasis

__all__ = ["FourierBasis"]
