"""Times a training step of the subgraph network on ZINC, with collation.

    python -m benchmarks.product_batch DATA [--cases ...] [--no-compile]

The baseline is the same network in PyG, on a dataset of precomputed product edges.
Targets, at 32 channels: 2x eager PyG, with at most 60% of its peak memory.
"""

import argparse
import copy
import itertools
from pathlib import Path
from types import SimpleNamespace

import torch
from torch_geometric.data import Batch, Data
from torch_geometric.utils import scatter

from benchmarks.timing import measure_median_times, measure_peak_memory, print_table
from examples.subgraph import SubgraphGNN
from experiments.subgraph import ATOM_COUNT, BOND_COUNT, load_graphs
from torch_geometric_product import ProductBatch, ProductGraph

BATCH_COUNT = 4  # of different sizes, which one timed call runs in turn
# The channels, the graphs in a batch, and the molecules that are joined into a graph.
CASES = {"zinc": (32, 32, 1), "wide": (96, 32, 1), "large": (32, 2, 10)}


class BuiltProduct(Data):
    """A molecule with the edges of both axes of its square, and all row indices."""

    def __inc__(self, key, value, *args, **kwargs):
        if key in ("root_index", "node_index"):
            return self.num_nodes
        if key.endswith("_index"):
            return len(self.coord)
        return super().__inc__(key, value, *args, **kwargs)


class BuiltGraph:
    """What ``SubgraphGNN`` needs of a ``ProductBatch``, from precomputed indices."""

    def __init__(self, data):
        self.coord = data.coord
        self.num_graphs = data.num_graphs
        self.num_atoms = data.x.size(0)
        self.indices = data.root_index, data.node_index
        self.diagonal_index = data.diagonal_index
        self.edges = [(data[f"axis{i}_index"], data[f"axis{i}_attr"]) for i in range(2)]

    def broadcast(self, x, axis):
        return x.index_select(0, self.indices[axis])

    def pool(self, x, axis, reduce):
        return scatter(x, self.indices[axis], 0, self.num_atoms, reduce)

    def get_diagonal(self, x):
        return x.index_select(0, self.diagonal_index)


class BuiltConv(torch.nn.Module):
    def __init__(self, convs):
        super().__init__()
        self.convs = convs

    def forward(self, x, graph):
        return self.convs[0](x, *graph.edges[0]) + self.convs[1](x, *graph.edges[1])


def build_product(data):
    product = ProductGraph(data, data).to_data()
    root, node = product.node_coord.t()
    first_index, second_index = product.edge_index.chunk(2, dim=1)
    first_attr, second_attr = product.edge_attr.chunk(2)
    return BuiltProduct(
        x=data.x,
        y=data.y,
        coord=product.node_coord,
        root_index=root,
        node_index=node,
        diagonal_index=(root == node).nonzero()[:, 0],
        axis0_index=first_index,
        axis0_attr=first_attr,
        axis1_index=second_index,
        axis1_attr=second_attr,
    )


def join_molecules(molecules):
    batch = Batch.from_data_list(molecules)
    return Data(batch.x, batch.edge_index, batch.edge_attr, batch.y[:1])


def create_step(model, batches, build_graph, is_compiled):
    """Return a function that trains on each batch, and returns the losses."""
    model = copy.deepcopy(model)
    if build_graph is BuiltGraph:
        for layer in model.layers:
            layer.conv = BuiltConv(layer.conv.convs)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    predict = model.predict
    if is_compiled:
        predict = torch.compile(predict, dynamic=True, fullgraph=True)

    def run_step(graphs):
        data = Batch.from_data_list(graphs)
        optimizer.zero_grad()
        nodes = SimpleNamespace(x=data.x, batch=data.batch)
        loss = (predict(nodes, build_graph(data)) - data.y).abs().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return lambda: [run_step(graphs) for graphs in batches]


def measure_peak_tensor_bytes(run):
    """Return the peak size of a call's live tensors, which excludes fragmentation."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = profile.profiler.kineto_results.events()
    changes = sorted(
        (e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"
    )
    return max(itertools.accumulate(size for _, size in changes))


def measure_case(name, molecules, args):
    channels, batch_size, molecule_count = CASES[name]
    selected = molecules[: BATCH_COUNT * batch_size * molecule_count]
    graphs = map(
        join_molecules, itertools.batched(selected, molecule_count, strict=True)
    )
    batches = list(itertools.batched(graphs, batch_size, strict=True))
    inputs = {
        "ProductBatch": (batches, lambda data: ProductBatch(data, data)),
        "PyG": ([list(map(build_product, batch)) for batch in batches], BuiltGraph),
    }
    torch.manual_seed(0)
    model = SubgraphGNN(ATOM_COUNT, BOND_COUNT, 1, channels)
    steps = {key: create_step(model, *value, False) for key, value in inputs.items()}
    if args.compile:
        for key, value in inputs.items():
            steps[f"{key}, compiled"] = create_step(model, *value, True)
    losses = torch.stack([step()[0] for step in steps.values()])
    torch.testing.assert_close(losses, losses[:1].expand_as(losses), rtol=1e-3, atol=0)
    times = measure_median_times(steps, args.seconds)
    for key, step in steps.items():
        milliseconds = 1e3 * times[key] / BATCH_COUNT
        speedup = times["PyG"] / times[key]
        peaks = measure_peak_tensor_bytes(step), measure_peak_memory(step)
        yield name, key, milliseconds, speedup, *(size / 1e6 for size in peaks)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the dataset directory")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, default=True
    )
    parser.add_argument("--seconds", type=float, default=3, help="for each timing")
    args = parser.parse_args(argv)
    molecules, _ = load_graphs(args.data, "zinc12k")
    rows = (row for name in args.cases for row in measure_case(name, molecules, args))
    print_table(
        ["Case", "Implementation", "ms", "Speedup", "Tensors MB", "RSS MB"], rows
    )


if __name__ == "__main__":
    main()
