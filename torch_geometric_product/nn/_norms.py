"""Recognizes the normalization layers that compute statistics of several rows."""

import torch
from torch_geometric import nn as pyg

BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)
_GRAPH_NORMS = (
    pyg.GraphNorm,
    pyg.GraphSizeNorm,
    pyg.InstanceNorm,
    pyg.PairNorm,
    pyg.MeanSubtractionNorm,
    torch.nn.InstanceNorm1d,
)


def is_graph_norm(module: torch.nn.Module) -> bool:
    """Return whether the module computes statistics over a graph's nodes."""
    if isinstance(module, pyg.LayerNorm):
        return module.mode == "graph"
    return isinstance(module, _GRAPH_NORMS)
