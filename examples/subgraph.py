"""Classifies molecules with a subgraph network, on the product of each with itself.

    python examples/subgraph.py DATA --dataset MUTAG

Row (u, v) of G □ G is node v in the copy of G that is rooted at u. PyG's TUDataset
loader stores its files in DATA/TU.
"""

import argparse
from pathlib import Path

import torch
from torch.nn import BatchNorm1d, Linear, Module, ModuleList, ReLU, Sequential
from torch_geometric.datasets import TUDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GINEConv, global_add_pool
from tqdm import trange

from torch_geometric_product import ProductBatch
from torch_geometric_product.nn import ProductConv


class SubgraphLayer(Module):
    """Row (u, v) receives from (u', v), from (u, v') and from the diagonal's (v, v)."""

    def __init__(self, channels, edge_dim):
        super().__init__()
        linears = Linear(channels, channels), Linear(channels, channels, bias=False)
        self.conv = ProductConv([GINEConv(f, edge_dim=edge_dim) for f in linears])
        self.diagonal = Linear(channels, channels, bias=False)
        self.update = Sequential(
            BatchNorm1d(channels), ReLU(inplace=True), Linear(channels, channels)
        )

    def forward(self, x, graph):
        roots = graph.broadcast(self.diagonal(graph.get_diagonal(x)), axis=1)
        return x + self.update(self.conv(x, graph) + roots)


class SubgraphGNN(Module):
    def __init__(self, in_channels, edge_dim, out_channels, channels=32, num_layers=4):
        super().__init__()
        self.embed_root = Linear(in_channels, channels)
        self.embed_node = Linear(in_channels, channels)
        self.root_marker = torch.nn.Parameter(torch.randn(channels))
        self.layers = ModuleList(
            SubgraphLayer(channels, edge_dim) for _ in range(num_layers)
        )
        self.readout = MLP([channels, channels], plain_last=False)
        self.head = MLP([channels, channels, out_channels], norm=None)

    def forward(self, data):
        return self.predict(data, ProductBatch(data, data))

    def predict(self, data, graph):
        root, node = graph.coord.split(1, dim=1)
        x = graph.broadcast(self.embed_root(data.x), axis=0)
        x = x + graph.broadcast(self.embed_node(data.x), axis=1)
        x = x + (root == node) * self.root_marker
        for layer in self.layers:
            x = layer(x, graph)
        nodes = self.readout(graph.pool(x, axis=1, reduce="mean"))
        return self.head(global_add_pool(nodes, data.batch, graph.num_graphs))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a writable dataset directory")
    parser.add_argument("--dataset", default="MUTAG", help="one with edge labels")
    parser.add_argument("--epochs", type=int, default=40)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    dataset = TUDataset(args.data / "TU", args.dataset).shuffle()
    test = dataset[:0.1]
    model = SubgraphGNN(test.num_features, test.num_edge_features, dataset.num_classes)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in trange(args.epochs):
        for data in DataLoader(dataset[0.1:], 32, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(data), data.y).backward()
            optimizer.step()
    model.eval()
    correct_count = sum((model(b).argmax(1) == b.y).sum() for b in DataLoader(test, 64))
    print(f"test accuracy {correct_count / len(test):.1%}, on {len(test)} graphs")


if __name__ == "__main__":
    main()
