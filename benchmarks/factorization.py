"""Factorization, compared with one SciPy breadth-first search and with SageMath.

Targets: at 10⁶ edges, at most 3x SciPy in the median and 6x at worst, and Dijkstra's
order within 3x of that; no higher ratios at 10⁷, in under 200 bytes per edge; 1,000x
SageMath at 10⁴ edges; 5,000 molecules per second through the transform.
"""

import argparse
import functools
import importlib.metadata
import itertools
import statistics
import time
import timeit

import networkx as nx
import numpy as np
import scipy.sparse as sp
from torch_geometric.datasets import TUDataset
from torch_geometric.utils import to_networkx

from benchmarks.sizes import print_size_table
from benchmarks.timing import (
    measure_first_calls,
    measure_median_times,
    measure_peak_memory,
    print_table,
)
from tests.generators import (
    build_undirected,
    generate_large_cases,
    shuffle_data,
    to_matrix,
)
from torch_geometric_product import Factor, ProductGraph, factorize
from torch_geometric_product.transforms import CartesianFactorize

FIRST_CALL = """
import time, torch
from torch_geometric_product import ProductGraph, factorize
data = ProductGraph.grid(28, 28).to_data()
for graph in (data, data.edge_subgraph(torch.arange(1, data.num_edges))):
    start = time.perf_counter()
    factorize(graph, approximate=graph is not data)
    print(time.perf_counter() - start)
"""


def build_scipy_baseline(data):
    """Return a call that builds a CSR matrix and runs one BFS: a lower bound."""
    source, target = data.edge_index.numpy()
    ones = np.ones(len(source))
    shape = (data.num_nodes, data.num_nodes)
    return lambda: sp.csgraph.breadth_first_order(
        sp.csr_array((ones, (source, target)), shape), 0, return_predecessors=False
    )


def generate_families(num_edges, names):
    for name, num_nodes, edges, weights, sizes in generate_large_cases(0, num_edges):
        if not names or name in names:
            yield name, build_undirected(num_nodes, edges, weights), tuple(sizes)


def compare_with_scipy(data, sizes, repeats):
    """Return SciPy's time, both searches as multiples of it, and the bytes per edge.

    Each time is the minimum of ``repeats``, since page faults make large calls noisy.
    """

    def run_factorize(search):
        assert factorize(data, search=search).shape == sizes

    # Without weights the two searches are identical.
    searches = ["bfs"] if data.edge_weight is None else ["bfs", "dijkstra"]
    calls = [
        build_scipy_baseline(data),
        *(functools.partial(run_factorize, s) for s in searches),
    ]
    times = [[] for _ in calls]

    def time_call(i):
        times[i].append(timeit.timeit(calls[i], number=1))

    # One run gives both the peak and the first time of the last call.
    memory = measure_peak_memory(lambda: time_call(-1)) / (data.num_edges / 2)
    for i in [*range(len(calls))] * repeats:
        if len(times[i]) < repeats:
            time_call(i)
    baseline, bfs, *dijkstra = map(min, times)
    return (
        1e3 * baseline,
        bfs / baseline,
        dijkstra[0] / baseline if dijkstra else None,
        memory,
    )


def benchmark_large(args):
    for _, data, _ in generate_families(1000, None):  # compiles
        factorize(data, search="dijkstra")
    printed, rows = itertools.tee(
        (name, *compare_with_scipy(data, sizes, args.repeats))
        for name, data, sizes in generate_families(int(args.edges), args.only)
    )
    header = ["SciPy, ms", "ratio", "Dijkstra", "bytes per edge"]
    print_table([f"{int(args.edges):,} edges", *header], printed)
    print(f"median ratio {statistics.median(row[2] for row in rows):.2f}")


def benchmark_sage(args):
    try:
        import passagemath_graphs  # noqa: F401
        from sage.graphs.graph import Graph
    except ImportError:
        print("SageMath is skipped: pip install passagemath-graphs")
        return
    print(f"passagemath-graphs {importlib.metadata.version('passagemath-graphs')}")

    def measure_row(name, data):
        graph = Graph(data.edge_index.t().tolist(), format="list_of_edges")
        start = time.perf_counter()
        graph.is_cartesian_product(certificate=True)
        sage_seconds = time.perf_counter() - start
        ours = measure_median_times({"ours": lambda: factorize(data)})["ours"]
        return name, sage_seconds, 1e3 * ours, sage_seconds / ours

    names = args.only or ["grid", "hypercube", "random_x_path"]
    print_table(
        ["10,000 edges", "SageMath, s", "factorize, ms", "speedup"],
        (measure_row(name, data) for name, data, _ in generate_families(10_000, names)),
    )


def generate_other_calls(size):
    """Yield calls on other input types and entry points, with about ``size`` arcs."""

    def build_shuffled(*factors):
        return shuffle_data(ProductGraph(*factors).to_data())

    call = functools.partial
    side = round((size / 8) ** 0.5)
    road = nx.random_geometric_graph(side, (2 / side) ** 0.5, seed=0)
    road.add_node(side)  # an isolated sensor
    steps = Factor.path(side)
    data = build_shuffled(road, steps)
    yield "factorize: disconnected roads × time", call(factorize, data)
    yield "the same, with `like`", call(factorize, data, like=[None, steps])
    yield "the same, as a SciPy matrix", call(factorize, to_matrix(data))
    network = to_networkx(data, to_undirected=True)
    yield "the same, as networkx", call(factorize, network)
    yield "`CartesianFactorize`", lambda: CartesianFactorize()(data)
    transform = CartesianFactorize()
    yield "the same graph again", call(transform, data)
    yield "`from_data`", call(ProductGraph.from_data, transform(data))
    cube = ProductGraph.grid(*[round((size / 3) ** (1 / 3))] * 3, directed=True)
    grid = cube.to_data()
    shuffled = shuffle_data(grid)
    yield "factorize: directed 3D grid", call(factorize, shuffled)
    yield "the same, with `num_factors=2`", call(factorize, shuffled, num_factors=2)
    grid.pos = grid.node_coord.float()
    yield "the same grid, with `pos`", call(factorize, shuffle_data(grid))
    primes = factorize(shuffle_data(grid))
    yield "`regroup`", call(primes.regroup, [0, 2], 1)
    yield "`orient`", primes.orient
    paths = build_shuffled(nx.empty_graph(size // 20), Factor.path(11))
    yield "factorize: many separate paths", call(factorize, paths)
    trees = build_shuffled(nx.empty_graph(2), nx.random_labeled_tree(size // 4, seed=0))
    yield "factorize: two copies of a tree", call(factorize, trees)


def benchmark_others(args):
    print_size_table("Arcs", (200, 100_000, 1_000_000), generate_other_calls, 0.05)


def benchmark_small(args):
    """Time the transform on small products, and on a copy of the TU datasets."""
    datasets = {
        "grids up to 6 × 7": [
            shuffle_data(ProductGraph.grid(2 + k % 5, 4 + k % 4).to_data(), k)
            for k in range(200)
        ]
    }
    if args.data:
        for name in ("MUTAG", "PTC_MR", "NCI1", "PROTEINS"):
            datasets[name] = list(TUDataset(f"{args.data}/TU", name))

    def measure_row(name, samples):
        transform = CartesianFactorize()
        seconds = measure_median_times(
            {"ours": lambda: [transform(data) for data in samples]}
        )
        return name, len(samples) / seconds["ours"]

    print_table(
        ["dataset", "graphs per second"],
        (measure_row(*item) for item in datasets.items()),
    )


def benchmark_first_call(args):
    print_table(
        ["first call", "seconds", "then with approximate=True"],
        measure_first_calls(FIRST_CALL),
    )


if __name__ == "__main__":
    parts = {
        "large": benchmark_large,
        "others": benchmark_others,
        "small": benchmark_small,
        "sage": benchmark_sage,
        "first_call": benchmark_first_call,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="+", choices=parts)
    parser.add_argument("--edges", type=float, default=1e6, help="for large")
    parser.add_argument("--repeats", type=int, default=3, help="for large")
    parser.add_argument(
        "--only", nargs="+", metavar="FAMILY", help="for large and sage"
    )
    parser.add_argument("--data", help="a writable directory that holds TU/, for small")
    arguments = parser.parse_args()
    for name in arguments.part:
        parts[name](arguments)
