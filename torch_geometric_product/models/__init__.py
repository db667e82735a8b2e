"""Ready networks, built from the layers of ``nn``."""

from torch_geometric_product.models.matrix_completion import MatrixCompletion
from torch_geometric_product.models.product_forecaster import ProductForecaster
from torch_geometric_product.models.product_gnn import ProductGNN
from torch_geometric_product.models.product_imputer import ProductImputer
from torch_geometric_product.models.wavelet_graph_classifier import (
    WaveletGraphClassifier,
)
from torch_geometric_product.models.wavelet_node_classifier import WaveletNodeClassifier

__all__ = [
    "MatrixCompletion",
    "ProductForecaster",
    "ProductGNN",
    "ProductImputer",
    "WaveletGraphClassifier",
    "WaveletNodeClassifier",
]
