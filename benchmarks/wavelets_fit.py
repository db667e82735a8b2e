"""The accuracy, time and memory of the default wavelet fit, beside the paper's fit.

    python -m benchmarks.wavelets_fit DATA [--only graphs scale dataset ...]

Targets: a relative error of at most 0.10 against (I + tL)⁻¹x, or 0.15 on grids; Cora,
PubMed and NCI1 fitted 10, 20 and 4 times faster than by the paper's fit; under 12 times
the time and memory for 10 times the nodes; compilation in under 12 s; AddWaveletPE
twice as fast as AddLaplacianEigenvectorPE. Run it with OMP_NUM_THREADS=1.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigsh
from torch_geometric.datasets import TUDataset
from torch_geometric.transforms import AddLaplacianEigenvectorPE

from benchmarks import wavelets_graphs as graphs
from benchmarks.mmf_speed import compute_sparse_lu, measure_call, measure_first_call
from benchmarks.timing import print_table
from tests.mmf.matrices import build_knn
from torch_geometric_product import Factor, ProductGraph, WaveletBasis
from torch_geometric_product.transforms import AddWaveletPE, MMFWavelets

SCALES = 2, 10, 100, 1000
PAPER_FIT_GRAPHS = {"Minnesota roads", "Cora", "CiteSeer", "PubMed", "64 × 64 grid"}
SIZES = 30, 2000, 20_000  # tiny, usual and ten times the usual
DENSE_SIZE = 5000  # above it, a dense eigendecomposition takes minutes
FIRST_CALL = """
import time
from torch_geometric.datasets import KarateClub
from torch_geometric_product.transforms import MMFWavelets
data, start = KarateClub()[0], time.perf_counter()
MMFWavelets()(data)
print(time.perf_counter() - start)
"""


def measure_seconds(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def measure_graphs(directory):
    for name, load in graphs.LAPLACIANS.items():
        laplacian = load(directory)
        x = torch.randn(laplacian.shape[0], 32 if laplacian.shape[0] < 5000 else 16)
        exact = {t: graphs.solve_exactly(laplacian, t, x) for t in SCALES}
        for matrix in [None, "diffusion"] if name in PAPER_FIT_GRAPHS else [None]:
            data, seconds = measure_seconds(
                graphs.fit_graph, directory, name, laplacian, matrix, use_cache=False
            )
            basis = WaveletBasis.from_data(data)
            coefficients = basis.analyze(x)
            frequency = basis.frequency[:, None]
            errors = (
                graphs.compute_error(
                    basis.synthesize(coefficients / (1 + t * frequency)), y
                )
                for t, y in exact.items()
            )
            sizes = len(data.wavelet_weight) / len(x), int(data.wavelet_stage.max()) + 1
            yield name, len(x), matrix or "default", *errors, *sizes, seconds


def measure_scale(_):
    for size in 20_000, 200_000:
        data = graphs.to_data(build_knn(size, dimension=2))
        yield size, *measure_call(partial(MMFWavelets(progress=False), data))[1:]


def measure_dataset(directory):
    molecules = list(TUDataset(directory / "TU", "NCI1"))
    for matrix in None, "diffusion":
        fitted, seconds = measure_seconds(list, map(MMFWavelets(matrix), molecules))
        entries = sum(len(data.wavelet_weight) for data in fitted)
        yield matrix or "default", entries / sum(d.num_nodes for d in fitted), seconds


def compute_first_eigenvectors(laplacian, count):
    """Like both transforms, skip the first eigenvector."""
    values, vectors = eigsh(laplacian, count + 1, sigma=-1e-6)
    return vectors[:, values.argsort()[1:]]


def select_largest_component(laplacian):
    """The null vectors of several components are not unique, so they cannot overlap."""
    label = connected_components(laplacian)[1]
    nodes = np.flatnonzero(label == np.bincount(label).argmax())
    return sparse.csr_array(laplacian)[nodes][:, nodes]


def measure_encoding(directory):
    """The overlap is the mean squared cosine of the angles between two subspaces."""
    cases = {f"2D kNN, {n:,}": build_knn(n, dimension=2) for n in (*SIZES, 100_000)}
    for name in "Minnesota roads", "Cora":
        cases[name] = select_largest_component(graphs.LAPLACIANS[name](directory))
    for name, laplacian in cases.items():
        data = graphs.to_data(laplacian)
        ours = partial(AddWaveletPE(16, progress=False), data)
        encoded, seconds, memory = measure_call(ours)
        pyg = partial(AddLaplacianEigenvectorPE(16, is_undirected=True), data)
        exact, exact_seconds, _ = measure_call(
            partial(compute_first_eigenvectors, laplacian, 16)
        )
        overlap = np.square(exact.T @ encoded.wavelet_pe.numpy()).sum() / 16
        yield name, seconds, memory, overlap, measure_call(pyg)[1], exact_seconds


def compute_fourier_bases(*laplacians):
    return [torch.linalg.eigh(torch.tensor(m.toarray()).float()) for m in laplacians]


def measure_breadth(_):
    """The baselines are exact: dense eigenvectors, and a sparse LU factorization."""
    for size in SIZES:
        for name, (ours, baseline) in list_calls(build_knn(size, dimension=2)):
            _, seconds, memory = measure_call(ours)
            baseline_time = baseline and 1e3 * measure_call(baseline)[1]
            yield name, size, 1e3 * seconds, baseline_time, memory


def list_calls(laplacian):
    data = graphs.to_data(laplacian)
    path = graphs.from_networkx(nx.path_graph(12))
    size = data.num_nodes
    product = ProductGraph(Factor.path(12), data)
    fit = partial(MMFWavelets(progress=False), data)
    fit_product = partial(WaveletBasis.from_product, product, progress=False)
    for name, call, factors in (
        ("MMFWavelets", fit, [laplacian]),
        ("from_product", fit_product, [path, laplacian]),
    ):
        baseline = partial(compute_fourier_bases, *factors)
        yield name, (call, baseline if size <= DENSE_SIZE else None)

    basis = WaveletBasis.from_data(fit())
    lu = compute_sparse_lu((sparse.eye_array(size) + 1000 * laplacian).astype("f"))
    for channels in 1, 32:
        x = torch.randn(size, channels)
        ours = partial(basis.filter, x, lambda frequency: 1 / (1 + 1000 * frequency))
        yield f"filter, {channels} channels", (ours, partial(lu.solve, x.numpy()))


TABLES = {
    "graphs": (
        measure_graphs,
        "graph|nodes|fit|t = 2|10|100|1000|entries a node|stages|seconds",
    ),
    "scale": (measure_scale, "nodes of a 2D kNN graph|seconds|peak MB"),
    "dataset": (measure_dataset, "fit of NCI1|entries a node|seconds"),
    "compile": (
        partial(measure_first_call, script=FIRST_CALL),
        "kernel cache|seconds of the first call",
    ),
    "encoding": (measure_encoding, "graph|seconds|MB|overlap|PyG|shift-invert eigsh"),
    "breadth": (measure_breadth, "call|nodes|ms|baseline's ms|peak MB"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a writable dataset directory")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=[*TABLES])
    args = parser.parse_args()
    torch.manual_seed(0)
    for matrix in None, "diffusion":  # compiles the kernels
        data = MMFWavelets(matrix, progress=False)(graphs.to_data(build_knn(520)))
        WaveletBasis.from_data(data).wavelets([0])
    for measure, header in map(TABLES.get, args.only):
        print_table(header.split("|"), measure(args.data))
