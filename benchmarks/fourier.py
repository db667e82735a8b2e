"""``FourierBasis`` against PyGSP and SciPy, and ``ProductImputer`` at two lengths.

OMP_NUM_THREADS=1 python -m benchmarks.fourier [--only filter interpolate imputer]

Targets: ``filter`` is 10 times as fast as PyGSP on the built product, and
``interpolate`` twice as fast as SciPy's faster solver, both at equal error.
"""

import argparse
import functools
import time

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import cg, spsolve

from benchmarks.timing import measure_median_times, measure_peak_memory, print_table
from torch_geometric_product import Factor, FourierBasis, ProductGraph
from torch_geometric_product.models import ProductImputer

RESPONSES = {
    "1 / (1 + 10 λ)": lambda frequency: 1 / (1 + 10 * frequency),
    "exp(-λ)": lambda frequency: np.exp(-frequency),
}
MAX_DIRECT_NODES = 20_000  # spsolve takes minutes on the larger products


def build_sensor_graph(size):
    """Connect each of ``size`` random points in the plane to its 4 nearest."""
    points = torch.rand(size, 2, generator=torch.Generator().manual_seed(0))
    neighbors = torch.cdist(points, points).topk(5, largest=False).indices[:, 1:]
    matrix = torch.zeros(size, size).scatter_(1, neighbors, 1)
    return Factor(matrix.maximum(matrix.T).nonzero().T, num_nodes=size)


def build_traffic_graph(steps):
    return ProductGraph(Factor.path(steps), build_sensor_graph(207))


def build_adjacency(edge_index, size):
    ones = np.ones(edge_index.size(1), np.float32)
    return sparse.csr_array((ones, edge_index.int().numpy()), (size, size))


def compute_error(actual, expected):
    expected = np.ravel(expected)
    return float(np.linalg.norm(np.ravel(actual) - expected) / np.linalg.norm(expected))


def find_chebyshev_degree(response, frequency, error):
    """Return the lowest degree whose error on white noise is at most ``error``."""
    sample = np.random.default_rng(0).choice(frequency, 2000)
    for degree in range(2, 1000):
        series = np.polynomial.Chebyshev.interpolate(
            response, degree, [0, frequency.max()]
        )
        if compute_error(series(sample), response(sample)) <= error:
            break
    return degree


def measure_filter():
    import pygsp

    cases = [
        ("288 steps × 207 sensors", build_traffic_graph(288), 1),
        ("288 steps × 207 sensors", build_traffic_graph(288), 16),
        ("2,016 steps × 207 sensors", build_traffic_graph(2016), 1),
        ("256 × 256 grid", ProductGraph.grid(256, 256), 1),
        ("Path of 100,000", ProductGraph.grid(100_000), 1),
        ("Path of 1,000,000", ProductGraph.grid(1_000_000), 1),
    ]
    for name, graph, channels in cases:
        basis = FourierBasis.from_product(graph, None)
        exact_basis = FourierBasis.from_product(graph, None, dtype=torch.float64)
        frequency = exact_basis.frequency.numpy()
        adjacency = build_adjacency(graph.to_data().edge_index, graph.num_nodes)
        built_graph = pygsp.graphs.Graph(sparse.csr_matrix(adjacency))
        built_graph._lmax = frequency.max()  # exact, which gives the lowest degree
        x = torch.randn(graph.num_nodes, channels)
        for formula, response in RESPONSES.items():
            expected = exact_basis.filter(x.double(), response)
            error = compute_error(basis.filter(x, response), expected)
            degree = find_chebyshev_degree(response, frequency, error)
            apply_pygsp = pygsp.filters.Filter(built_graph, response).filter
            calls = {
                "ours": functools.partial(basis.filter, x, response),
                "pygsp": functools.partial(apply_pygsp, x.numpy(), order=degree),
            }
            errors = f"{error:.0e} ({compute_error(calls['pygsp'](), expected):.0e})"
            ours, theirs = measure_median_times(calls, seconds=0.2).values()
            milliseconds = 1000 * ours, 1000 * theirs
            yield name, channels, formula, errors, degree, *milliseconds, theirs / ours


def solve_with_scipy(graph, y, mask, scale, rtol):
    """Build the matrix, and solve it by Jacobi-preconditioned CG, or else directly."""
    time_laplacian, road_laplacian = (
        sparse.csgraph.laplacian(build_adjacency(f.edge_index, f.num_nodes))
        for f in graph.factors
    )
    time_term = scale * time_laplacian + scale * sparse.eye_array(graph.shape[0])
    road_term = road_laplacian + sparse.eye_array(graph.shape[1])
    # (T + I) ⊗ (R + I) - I is the penalty, from a single Kronecker product.
    matrix = sparse.kron(time_term.astype("f4"), road_term.astype("f4"), format="csr")
    matrix += sparse.diags_array(mask.astype("f4") - np.float32(scale))
    if rtol is None:
        return spsolve(matrix, y * mask, permc_spec="MMD_AT_PLUS_A")
    preconditioner = sparse.diags_array(1 / matrix.diagonal())
    return cg(matrix, y * mask, rtol=rtol, M=preconditioner)[0]


def measure_interpolation(steps, gaps, scale):
    graph = build_traffic_graph(steps)
    mask = torch.rand(graph.shape) > 0.25
    if gaps == "blocks":
        mask = mask[::24].repeat_interleave(24, dim=0)
    mask = mask.flatten()
    y = torch.randn(graph.shape).cumsum(0).flatten()

    def compute_penalty(time, road):
        return scale * (time + road + time * road)

    def interpolate():
        basis = FourierBasis.from_product(graph, None)
        return basis.interpolate(y, mask, compute_penalty, rtol=1e-3)

    exact_basis = FourierBasis.from_product(graph, None, dtype=torch.float64)
    expected = exact_basis.interpolate(y.double(), mask, compute_penalty, rtol=1e-6)
    error = compute_error(interpolate(), expected)
    solve = functools.partial(solve_with_scipy, graph, y.numpy(), mask.numpy(), scale)
    for rtol in np.geomspace(1e-3, 1e-8, 11):
        cg_error = compute_error(solve(rtol), expected)
        if cg_error <= 2 * error:
            break
    basis = FourierBasis.from_product(graph, None)
    calls = {
        "solve": lambda: basis.interpolate(y, mask, compute_penalty, rtol=1e-3),
        "ours": interpolate,
        "cg": lambda: solve(rtol),
    }
    ours, total, *others = measure_median_times(calls, seconds=0.2).values()
    if graph.num_nodes <= MAX_DIRECT_NODES:
        others.append(measure_call(lambda: solve(None))[0])
    milliseconds = [1000 * seconds for seconds in (ours, total, *others)]
    errors = f"{error:.0e} ({cg_error:.0e})"
    return steps, gaps, scale, errors, *[*milliseconds, None][:4], min(others) / ours


def measure_interpolate():
    for steps in 96, 2016:
        for gaps, scale in (
            ("points", 0.01),
            ("points", 1),
            ("blocks", 1),
            ("blocks", 100),
        ):
            yield measure_interpolation(steps, gaps, scale)


def measure_call(run):
    """Return the seconds and the peak MB of one call."""
    times = []

    def run_timed():
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)

    memory = measure_peak_memory(run_timed)
    return times[0], memory / 1e6


def measure_imputer():
    ProductImputer().fit(torch.randn(100, 36), progress=False)  # imports SciPy's FFT
    for steps in 2_400, 24_000:
        sources = torch.randn(steps + 23, 8).unfold(0, 24, 1).sum(2)
        series = sources @ torch.rand(8, 36) + torch.randn(steps, 36)
        is_gap = (torch.rand(steps // 24, 36) < 0.1).repeat_interleave(24, dim=0)
        series[is_gap | (torch.rand(steps, 36) < 0.1)] = torch.nan
        imputer = ProductImputer()
        calls = [
            functools.partial(imputer.fit, series, progress=False),
            functools.partial(imputer, series),
            functools.partial(imputer, series, return_std=True),
        ]
        yield steps, *("{:.2f} ({:.0f})".format(*measure_call(c)) for c in calls)


TABLES = {
    "filter": (
        "Graph|Channels|Response|Error (PyGSP)|Degree|filter, ms|PyGSP, ms|Speedup",
        measure_filter,
    ),
    "interpolate": (
        "Steps|Gaps|Scale|Error (cg)|interpolate, ms|With from_product|cg|spsolve|"
        "Speedup",
        measure_interpolate,
    ),
    "imputer": ("Steps|fit, s (MB)|A call|With return_std", measure_imputer),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    for name in parser.parse_args().only:
        torch.manual_seed(0)
        header, measure = TABLES[name]
        print_table(header.split("|"), measure())


if __name__ == "__main__":
    main()
