"""Two WaveletConv layers against two GCNConv layers, on the public Planetoid splits.

Both get GCN's own training protocol. The epoch is chosen on validation data. The model
"clusters" has a basis for each Louvain community, and trains on mini-batches of them.

    python -m benchmarks.wavelets_accuracy DATA [--runs 10] [--names Cora CiteSeer]
"""

import argparse
import functools
import math
import statistics
from pathlib import Path

import networkx as nx
import torch
import torch.nn.functional as F
from torch_geometric.datasets import Planetoid
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv
from torch_geometric.transforms import NormalizeFeatures
from torch_geometric.utils import to_networkx

from benchmarks.timing import print_table
from torch_geometric_product import WaveletBasis
from torch_geometric_product.nn import WaveletConv
from torch_geometric_product.transforms import MMFWavelets

BATCH_COUNT = 4  # of clusters


def train_model(build_layer, batches, seed):
    """Return the best validation accuracy, and the test accuracy at that epoch.

    Each batch is a ``Data``, and the second argument of the layers.
    """
    torch.manual_seed(seed)
    labels = torch.cat([data.y for data, _ in batches])
    masks = [
        torch.cat([data[name] for data, _ in batches])
        for name in ("val_mask", "test_mask")
    ]
    first = build_layer(batches[0][0].num_features, 16)
    second = build_layer(16, int(labels.max()) + 1)
    parameters = [*first.parameters(), *second.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=0.01, weight_decay=5e-4)
    # Dropout on the nonzero features alone is equivalent, and far faster.
    training = [
        (data, graph, data.x.nonzero(as_tuple=True), data.x.clone())
        for data, graph in batches
        if data.train_mask.any()
    ]
    best = 0.0, 0.0
    for _ in range(200):
        for data, graph, nonzero, dropped in training:
            dropped[nonzero] = F.dropout(data.x[nonzero])
            out = second(F.dropout(first(dropped, graph).relu()), graph)
            optimizer.zero_grad()
            F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
            optimizer.step()
        with torch.no_grad():
            outputs = [second(first(d.x, graph).relu(), graph) for d, graph in batches]
        is_correct = torch.cat(outputs).argmax(1) == labels
        scores = tuple(100 * is_correct[mask].float().mean().item() for mask in masks)
        if scores[0] > best[0]:
            best = scores
    return best


def build_batches(data, model):
    if model == "GCN":
        return [(data, data.edge_index)]
    if model != "clusters":
        transform = MMFWavelets(None if model == "default" else model)
        return [(data, WaveletBasis.from_data(transform(data)))]
    graph = to_networkx(data, to_undirected=True)
    clusters = [
        MMFWavelets()(data.subgraph(torch.tensor(sorted(nodes))))
        for nodes in nx.community.louvain_communities(graph, seed=0)
    ]
    loader = DataLoader(clusters, math.ceil(len(clusters) / BATCH_COUNT))
    return [(batch, WaveletBasis.from_data(batch)) for batch in loader]


def format_scores(runs):
    return [
        f"{statistics.mean(scores):.1f} ± {statistics.pstdev(scores):.1f}"
        for scores in zip(*runs, strict=True)
    ]


def compare_models(data_directory, names, models, runs):
    for name in names:
        data = NormalizeFeatures()(Planetoid(data_directory / "Planetoid", name)[0])
        for model in models:
            layer = WaveletConv
            if model == "GCN":
                layer = functools.partial(GCNConv, cached=True)
            batches = build_batches(data, model)
            scores = [train_model(layer, batches, seed) for seed in range(runs)]
            yield name, model, *format_scores(scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="holds Planetoid/")
    parser.add_argument("--names", nargs="+", default=["Cora", "CiteSeer"])
    parser.add_argument(
        "--models", nargs="+", default=["GCN", "default", "diffusion", "laplacian"]
    )
    parser.add_argument("--runs", type=int, default=10)
    header = "Graph", "Model", "Validation %", "Test %"
    print_table(header, compare_models(**vars(parser.parse_args())))
