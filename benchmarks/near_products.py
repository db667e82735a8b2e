"""Graphs that are nearly products: recovery of their coordinates, and the layers.

Targets: 98% of the nodes right, and no accepted result under 90%; no prime graph
accepted; 10⁶ edges in at most 30 times the exact call's time. With half of the cells
kept, a layer takes at most 1.5 times the full product's time, and a third of PyG's.
"""

import argparse
import functools
import timeit

import networkx as nx
import numpy as np
import scipy.io
import scipy.ndimage
import torch
from torch_geometric.datasets import Planetoid, TUDataset
from torch_geometric.nn import ChebConv, GCNConv
from torch_geometric.utils import subgraph as select_subgraph

from benchmarks.sizes import print_size_table
from benchmarks.timing import measure_median_times, measure_peak_memory, print_table
from benchmarks.workloads import build_step
from tests.near_products import (
    build_connected,
    build_geometric,
    build_knn,
    build_masked_grid,
    compute_accuracy,
    generate_masks,
    perturb_product,
)
from torch_geometric_product import Factor, NearProductGraph, ProductGraph, factorize
from torch_geometric_product.nn import AnisotropicConv, ProductConv
from torch_geometric_product.transforms import CartesianFactorize

path = Factor.path
cycle = Factor.cycle
PERTURBATIONS = {
    "10% edges": {"edges": 0.1},
    "10% nodes": {"nodes": 0.1},
    "40% blobs": {"blobs": 0.4},
    "5% spurious": {"spurious": 0.05},
    "20% edges": {"edges": 0.2},
    "20% nodes": {"nodes": 0.2},
}


def load_sensor_graphs(data_directory):
    directory = f"{data_directory}/traffic"
    for name in ("PEMS04", "PEMS08"):
        rows = np.loadtxt(f"{directory}/graphs/{name}.csv", delimiter=",", skiprows=1)
        yield name, build_connected(rows[:, :2].T)
    matrix = np.loadtxt(f"{directory}/los_loop/los_adj.csv", delimiter=",")
    yield "Los-loop", build_connected(np.argwhere(matrix).T)


def benchmark_recovery(args):
    families = {
        "grid 64 × 48": lambda rng: [path(64), path(48)],
        "torus 40 × 50": lambda rng: [cycle(40), cycle(50)],
        "grid 12 × 14 × 16": lambda rng: [path(12), path(14), path(16)],
        "torus 10 × 12 × 14": lambda rng: [cycle(10), cycle(12), cycle(14)],
        "kNN 50 × kNN 60": lambda rng: [build_knn(n, 5, rng) for n in (50, 60)],
        "kNN 14 × kNN 16 × 12": lambda rng: [
            *(build_knn(n, 3, rng) for n in (14, 16)),
            path(12),
        ],
    }
    for name, graph in load_sensor_graphs(args.data) if args.data else ():
        families[f"{name} × 24"] = lambda rng, graph=graph: [graph, path(24)]

    def measure_cell(build_factors, rates):
        scores = []
        for seed in range(args.seed, args.seed + args.runs):
            rng = np.random.default_rng(seed)
            factors = build_factors(rng)
            data = perturb_product(factors, rng, **rates)
            graph = factorize(data, approximate=True, num_factors=len(factors))
            if graph.num_factors > 1:
                scores.append(100 * compute_accuracy(graph.coord, data.true_coord))
        if not scores:
            return "all rejected"
        rejected = args.runs - len(scores)
        summary = f"{np.mean(scores):.1f} ({min(scores):.1f})"
        return summary + f", {rejected} rejected" * bool(rejected)

    print_table(
        ["% correct: mean (worst)", *PERTURBATIONS],
        (
            (name, *(measure_cell(build, rates) for rates in PERTURBATIONS.values()))
            for name, build in families.items()
        ),
    )


def benchmark_masks(args):
    """Recover grids that have every edge between the cells of a mask."""
    masks = dict(generate_masks())
    masks["triangle"] = np.tri(30, dtype=bool)
    if args.data:
        is_ocean = ~np.load(f"{args.data}/SST/sst_pacific.npz")["land"]
        coast_distance = scipy.ndimage.distance_transform_edt(is_ocean)
        masks["ocean"] = is_ocean
        masks["ocean × 5 steps"] = is_ocean[..., None].repeat(5, axis=2)
        masks["ocean, sloping floor"] = coast_distance[..., None] > 1.5 * np.arange(5)

    def measure_row(name, mask):
        scores = []
        right_shape_count = 0
        for seed in range(args.seed, args.seed + args.runs):
            data = build_masked_grid(mask, np.random.default_rng(seed))
            graph = factorize(data, approximate=True, num_factors=mask.ndim)
            scores.append(100 * compute_accuracy(graph.coord, data.true_coord))
            right_shape_count += list(graph.shape) == sorted(mask.shape)
        summary = f"{np.mean(scores):.1f} ({min(scores):.1f})"
        return name, " × ".join(map(str, mask.shape)), summary, right_shape_count

    print_table(
        ["mask", "grid", "% correct: mean (worst)", "runs with the right shape"],
        (measure_row(*item) for item in masks.items()),
    )


def benchmark_primes(args):
    """Count the graphs that are accepted as near products. Needs ``--data``."""
    roads = scipy.io.mmread(
        f"{args.data}/traffic/graphs/road-minnesota.mtx", spmatrix=False
    )
    planetoid = f"{args.data}/Planetoid"
    groups = {
        "citations": [
            Planetoid(planetoid, n)[0] for n in ("Cora", "CiteSeer", "PubMed")
        ],
        "roads": [roads, *(graph for _, graph in load_sensor_graphs(args.data))],
        "geometric": [build_geometric(2000, 3 + k, k) for k in range(12)],
    }
    for name in ("MUTAG", "PTC_MR", "NCI1", "PROTEINS"):
        groups[name] = TUDataset(f"{args.data}/TU", name)

    def count_accepted(graphs):
        results = (factorize(graph, approximate=True) for graph in graphs)
        return sum(isinstance(result, NearProductGraph) for result in results)

    print_table(
        ["graphs", "count", "accepted"],
        (
            (name, len(graphs), count_accepted(graphs))
            for name, graphs in groups.items()
        ),
    )


def benchmark_large(args):
    rng = np.random.default_rng(0)
    scale = args.edges / 1e6
    length = round((args.edges / 2) ** 0.5)
    grid = [path(length)] * 2
    side = round(400 * scale**0.5)
    count = round(6700 * scale)
    hubs = nx.barabasi_albert_graph(count, 2, seed=0)
    cases = {
        "grid, 10% nodes": (grid, "10% nodes"),
        "grid, 10% edges": (grid, "10% edges"),
        "grid, 5% spurious": (grid, "5% spurious"),
        "grid, 20% nodes": (grid, "20% nodes"),
        "3D grid, 10% edges": ([path(round(70 * scale ** (1 / 3)))] * 3, "10% edges"),
        "kNN × kNN, 10% edges": ([build_knn(side, 5, rng)] * 2, "10% edges"),
        "Barabási–Albert × 50, 10% nodes": ([hubs, path(50)], "10% nodes"),
        "star × star, 5% spurious": ([nx.star_graph(length)] * 2, "5% spurious"),
    }

    def measure_row(name, factors, perturbation):
        exact, data = (
            perturb_product(factors, rng, **r)
            for r in ({}, PERTURBATIONS[perturbation])
        )
        results = []

        def run():
            results.append(factorize(data, approximate=True, num_factors=len(factors)))

        memory = measure_peak_memory(run) / (data.num_edges / 2)
        seconds = timeit.timeit(run, number=1)
        baseline = min(timeit.repeat(lambda: factorize(exact), number=1, repeat=3))
        accuracy = 100 * compute_accuracy(results[0].coord, data.true_coord)
        return name, accuracy, seconds, seconds / baseline, memory

    factorize(perturb_product([path(20)] * 2, rng, nodes=0.1), approximate=True)
    print_table(
        [f"{args.edges:,.0f} edges", "% correct", "s", "÷ exact", "bytes per edge"],
        (measure_row(name, *case) for name, case in cases.items()),
    )


def benchmark_layers(args):
    """Time forward and backward, with 32 channels."""
    rng = np.random.default_rng(0)
    workloads = {
        "32 × (32 × 32)": (32, ProductGraph.grid(32, 32)),
        "8 × (30 × 84)": (8, ProductGraph.grid(30, 84)),
        "32 × (207 × 12)": (32, ProductGraph(build_knn(207, 6, rng), path(12))),
    }
    chebyshev = ChebConv(32, 32, K=5)
    gcns = [GCNConv(32, 32), GCNConv(32, 32)]
    layers = {
        "`AnisotropicConv`": (
            AnisotropicConv(32, 32),
            lambda x, edges: chebyshev(x, edges[-1]),
        ),
        "`ProductConv`": (
            ProductConv(gcns),
            lambda x, edges: gcns[0](x, edges[0]) + gcns[1](x, edges[1]),
        ),
    }

    def create_step(conv, shape, graph):
        x = torch.randn(*shape, 32, requires_grad=True)
        grad = torch.randn_like(x)

        def run_step():
            x.grad = None
            conv(x, graph).backward(grad)

        return run_step

    def measure_row(name, layer, fraction):
        (batch_size, graph) = workloads[name]
        (conv, baseline) = layers[layer]
        subgraph = graph.subgraph(rng.random(graph.shape) < fraction)
        grid = (batch_size, *graph.shape)
        flat = (batch_size, subgraph.num_nodes)
        index = subgraph.to_data().edge_index
        edges = [index[:, torch.ne(*column[index])] for column in subgraph.coord.t()]
        steps = {
            "full": create_step(conv, grid, graph),
            "flat": create_step(conv, flat, subgraph),
            "grid": create_step(conv, grid, subgraph),
            "PyG": create_step(baseline, flat, [*edges, index]),
        }
        full, flat, grid, pyg = measure_median_times(steps, 0.4).values()
        ratios = flat / full, grid / full, pyg / flat, pyg / grid
        return layer, name, f"{fraction:.0%}", 1e3 * full, *ratios

    header = ["full, ms", "flat ÷ full", "grid ÷ full", "PyG ÷ flat", "PyG ÷ grid"]
    print_table(
        ["layer", "batch × shape", "kept", *header],
        (
            measure_row(name, layer, fraction)
            for layer in layers
            for name in workloads
            for fraction in (0.5, 0.9)
        ),
    )


def generate_subgraph_calls(factors, rng):
    """Yield calls on 90% of a product, beside PyG on edges that are already built."""
    graph = ProductGraph(*factors)
    mask = torch.from_numpy(rng.random(graph.shape) < 0.9)
    index = graph.to_data().edge_index
    cells = mask.flatten()
    select = functools.partial(select_subgraph, cells, relabel_nodes=True)
    yield (
        "`subgraph`",
        lambda: graph.subgraph(mask),
        lambda: select(index, num_nodes=len(cells)),
    )
    subgraph = graph.subgraph(mask)
    yield "`to_data` of the subgraph", subgraph.to_data
    x = torch.randn(subgraph.num_nodes, 32)
    yield (
        "`to_grid` of the subgraph",
        lambda: subgraph.to_grid(x),
        lambda: x.new_zeros(len(cells), 32).index_put_((cells,), x),
    )
    yield "`ProductConv` on the subgraph", *build_conv_steps(subgraph, conv_count=2)


def generate_recovery_calls(factors, rng):
    """Yield calls on a product with 5% spurious edges, and on its recovered graph."""
    exact, data = (perturb_product(factors, rng, spurious=rate) for rate in (0, 0.05))
    recover = functools.partial(factorize, data, approximate=True)
    run_exact = functools.partial(factorize, exact)
    yield "`factorize(approximate=True)`", recover, run_exact
    yield (
        "`factorize(approximate=True, num_factors=2)`",
        functools.partial(recover, num_factors=2),
        run_exact,
    )
    yield (
        "`CartesianFactorize(approximate=True)`",
        lambda: CartesianFactorize(approximate=True)(data),
        run_exact,
    )
    graph = recover(num_factors=2)
    yield "The result's `find_defects`", graph.find_defects
    yield "`NearProductGraph.regroup`", lambda: graph.regroup(1, 0)
    yield "`NearProductGraph.orient`", graph.orient
    mask = torch.from_numpy(rng.random(graph.shape) < 0.9)
    is_kept = mask[*graph.coord.t()]
    yield (
        "`NearProductGraph.subgraph`",
        lambda: graph.subgraph(mask),
        lambda: data.subgraph(is_kept),
    )

    yield "`off_axis_conv` on it", *build_conv_steps(graph, conv_count=3)
    conv = AnisotropicConv(32, 32, off_axis=True)
    chebyshev = ChebConv(32, 32, K=5)
    x, grad = torch.randn(2, data.num_nodes, 32)
    index = data.edge_index
    baseline = build_step(lambda x: chebyshev(x, index), x, chebyshev, grad)
    step = build_step(lambda x: conv(x, graph), x, conv, grad)
    yield "`off_axis=True` on it", step, baseline
    step = build_step(lambda x: conv(x, index, None, graph.coord), x, conv, grad)
    yield "The same, on its `edge_index`", step, baseline


def build_conv_steps(graph, conv_count):
    """Return steps of ProductConv and of PyG. A third conv takes the off-axis edges."""
    convs = [GCNConv(32, 32) for _ in range(conv_count)]
    layer = ProductConv(convs[:2], off_axis_conv=convs[2] if convs[2:] else None)
    cached = torch.nn.ModuleList(GCNConv(32, 32, cached=True) for _ in convs)
    index = graph.to_data().edge_index
    changed_axes = torch.ne(*graph.coord[index]).long() @ torch.tensor([1, 2])
    edges = [index[:, changed_axes == k + 1] for k in range(conv_count)]
    x, grad = torch.randn(2, graph.num_nodes, 32)

    def run_pyg(x):
        outputs = [conv(x, part) for conv, part in zip(cached, edges, strict=True)]
        return sum(outputs[1:], outputs[0])

    step = build_step(lambda x: layer(x, graph), x, layer, grad)
    return step, build_step(run_pyg, x, cached, grad)


def benchmark_calls(args):
    def generate_calls(cell_count):
        rng = np.random.default_rng(0)
        side = round((cell_count / 2) ** 0.5)
        factors = [path(side), path(cell_count // side)]
        yield from generate_subgraph_calls(factors, rng)
        yield from generate_recovery_calls(factors, rng)

    print_size_table("Cells", (200, 10_000, 100_000), generate_calls)


if __name__ == "__main__":
    parts = {
        "calls": benchmark_calls,
        "recovery": benchmark_recovery,
        "masks": benchmark_masks,
        "primes": benchmark_primes,
        "large": benchmark_large,
        "layers": benchmark_layers,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="+", choices=parts)
    parser.add_argument("--data", help="a writable copy of the datasets")
    parser.add_argument("--runs", type=int, default=10, help="for recovery and masks")
    parser.add_argument("--seed", type=int, default=2000, help="of the first run")
    parser.add_argument("--edges", type=float, default=1e6, help="for large")
    arguments = parser.parse_args()
    for name in arguments.part:
        parts[name](arguments)
