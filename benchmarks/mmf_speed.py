"""The error, time and memory of fit_mmf with default settings, against its targets."""

import argparse
import io
import time
from pathlib import Path

import numpy as np
import torch
from scipy import sparse
from scipy.linalg import eigh
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg, splu

from benchmarks.timing import (
    measure_first_calls,
    measure_median_times,
    measure_peak_memory,
    print_table,
)
from tests.mmf import matrices
from torch_geometric_product import fit_mmf
from torch_geometric_product.mmf import MMF

FIRST_CALL = """
import time
from tests.mmf.matrices import build_knn
from torch_geometric_product import fit_mmf
matrix, start = build_knn(600), time.perf_counter()
fit_mmf(matrix[:30, :30], progress=False), fit_mmf(matrix, progress=False)
print(time.perf_counter() - start)
"""


def measure_call(function):
    """Return a call's result, seconds and peak MB. One of over a second is run once."""
    runs = []

    def run_once():
        start = time.perf_counter()
        runs.append((function(), time.perf_counter() - start))

    memory = measure_peak_memory(run_once) / 1e6
    result, seconds = runs[0]
    if seconds < 1:
        seconds = measure_median_times({"call": function}, 0.2)["call"]
    return result, seconds, memory


def measure_fit(matrix, **options):
    return measure_call(lambda: fit_mmf(matrix, progress=False, **options))


def compute_sparse_lu(matrix):
    """Return SuperLU's factors, in its fastest mode for a positive definite matrix."""
    options = {"SymmetricMode": True}
    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)


def measure_targets(data):
    """Errors of the two large graphs are fractions of the off-diagonal norm."""
    for name, matrix, core_size, errors, limit in [
        ("karate", matrices.build_karate(), 8, {2: 1.1, 4: 0.4, 8: 0.1}, 1),
        ("Cayley", matrices.build_cayley(), 16, {2: 1.6, 4: 0.15, 8: 0.05}, 2),
        ("Kronecker", matrices.build_kronecker(), 16, {8: 48}, 10),
        ("Cora", matrices.load_planetoid(data, "Cora"), 208, {8: 5.1}, 5),
        ("PubMed", matrices.load_planetoid(data, "PubMed"), 256, {4: 0.32}, 10),
        ("kNN, plane", matrices.build_knn(170_000, dimension=2), 256, {4: 0.45}, 60),
    ]:
        large = matrix.shape[0] > 5000
        unit = matrices.compute_off_diagonal_norm(matrix) if large else 1
        eigh_seconds = None if large else _measure_eigh(matrices.to_dense(matrix))
        for k, error in errors.items():
            mmf, seconds, memory = measure_fit(matrix, k=k, core_size=core_size)
            case = name, mmf.num_nodes, core_size, k, mmf.error / unit, error
            ratio = eigh_seconds and seconds / eigh_seconds
            yield *case, seconds, limit, ratio, mmf.num_stages, memory


def measure_breadth(_):
    """Every call on matrices to which nothing was tuned. Times are in milliseconds."""
    cases = {"indefinite": [30, 300, 3000, 30_000], "smooth_kernel": [300, 3000]}
    for name, sizes in cases.items():
        for size in sizes:
            mmf, seconds, memory = measure_fit(getattr(matrices, f"build_{name}")(size))
            yield name, size, 1e3 * seconds, memory, *_measure_calls(mmf)


def measure_hubs(_):
    """Every leaf of a star is a neighbor of its hub. There is no refinement."""
    for size in 4000, 16_000, 64_000:
        leaves = np.arange(1, size)
        star = matrices.build_graph_laplacian(0 * leaves, leaves, size)
        yield size, *measure_fit(star, steps=0)[1:]


def measure_operator(_):
    """The baselines use the sparse matrix itself, so they are exact."""
    for size in 30, 3000, 30_000:
        matrix = matrices.build_knn(size) + 0.01 * sparse.eye_array(size)
        for name, (ours, baseline) in _list_operator_calls(matrix).items():
            _, seconds, memory = measure_call(ours)
            yield name, size, 1e3 * seconds, 1e3 * measure_call(baseline)[1], memory


def measure_first_call(_, script=FIRST_CALL):
    return measure_first_calls(script)


def _list_operator_calls(matrix):
    mmf = fit_mmf(matrix, progress=False)
    lu = compute_sparse_lu(matrix)
    operator = aslinearoperator(mmf)
    exact = aslinearoperator(matrix)
    inverse = LinearOperator(mmf.shape, lambda x: mmf.solve(x).numpy(), dtype=float)
    x = np.random.default_rng(0).normal(size=(mmf.num_nodes, 16))
    b = x[:, 0].copy()
    return {
        "solve, 1 column": (lambda: mmf.solve(b), lambda: lu.solve(b)),
        "solve, 16 columns": (lambda: mmf.solve(x), lambda: lu.solve(x)),
        "operator, 1 column": (lambda: operator @ b, lambda: exact @ b),
        "operator, 16 columns": (lambda: operator @ x, lambda: exact @ x),
        "cg with solve": (lambda: cg(matrix, b, M=inverse), lambda: cg(matrix, b)),
    }


def _measure_eigh(matrix):
    return measure_call(lambda: eigh(matrix, driver="evd"))[1]


def _measure_calls(mmf):
    x = torch.randn(mmf.num_nodes, 16, dtype=torch.float64)
    file = io.BytesIO()
    mmf.save(file)
    calls = {
        "analyze": lambda: mmf.analyze(x),
        "product": lambda: mmf @ x,
        "save": lambda: mmf.save(io.BytesIO()),
        "load": lambda: MMF.load(io.BytesIO(file.getvalue())),
    }
    if mmf.num_nodes <= 3000:
        calls["reconstruct"] = mmf.reconstruct
    times = [1e3 * seconds for seconds in measure_median_times(calls, 0.06).values()]
    return [*times, None][:5]


TABLES = {
    measure_targets: (
        "matrix, n, core, k, error, target, seconds, target, × eigh, stages, MB"
    ),
    measure_breadth: (
        "matrix, n, fit_mmf, MB, analyze, mmf @ x, save, load, reconstruct"
    ),
    measure_hubs: "nodes of a star, seconds, MB",
    measure_operator: "call, n, ms, SciPy's ms, MB",
    measure_first_call: "cache, seconds",
}


def main():
    names = [table.__name__.removeprefix("measure_") for table in TABLES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of datasets")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    for size in 30, 600:  # compiles
        mmf = fit_mmf(matrices.build_knn(size), progress=False)
    mmf.analyze(np.ones(size))
    for name, (table, header) in zip(names, TABLES.items(), strict=True):
        if name in args.only:
            print_table(header.split(", "), table(args.data))


if __name__ == "__main__":
    main()
