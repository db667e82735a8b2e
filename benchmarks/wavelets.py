"""The time of the wavelet transform and of WaveletConv, and the error of filters.

    python -m benchmarks.wavelets DATA [--only transform filter layer] [--device cuda]

Targets: the transform no slower than in the paper's basis, and 3x a product with the
built W; a filter within 2% where a polynomial of degree 64 is, and within 10%
elsewhere; (I + 1000 L)⁻¹x at 5x the Chebyshev polynomial of equal error, in torch and
in PyGSP; a layer and a network as fast as GCNConv's; 25 ms of host work for a batch on
the portable backend. The filter table needs PyGSP, and runs on the CPU.
"""

import argparse
import functools
import statistics
import time
from pathlib import Path

import networkx as nx
import numpy as np
import torch
from scipy import sparse
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import TUDataset
from torch_geometric.nn import GCNConv
from torch_geometric.utils import to_undirected

from benchmarks import wavelets_graphs as graphs
from benchmarks.timing import measure_median_times, print_table
from benchmarks.workloads import build_step
from torch_geometric_product import ProductGraph, WaveletBasis, use_backend
from torch_geometric_product.nn import WaveletConv
from torch_geometric_product.transforms import MMFWavelets

CHANNELS = 32, 256
BUILT_SIZE = 5000  # W is built only for smaller graphs
RESPONSES = {
    "heat": lambda f: (-10 * f).exp(),
    "low-pass, t = 100": lambda f: 1 / (1 + 100 * f),
    "t = 1,000": lambda f: 1 / (1 + 1000 * f),
    "t = 10,000": lambda f: 1 / (1 + 10_000 * f),
    "band at 0.6": lambda f: (-(((f - 0.6) / 0.1) ** 2)).exp(),
    "band at 0.02": lambda f: (-(((f - 0.02) / 0.005) ** 2)).exp(),
    "high-pass": lambda f: f / (0.1 + f),
    "hat at 0.1": lambda f: 10 * f * (1 - 10 * f).exp(),
    "hat at 0.001": lambda f: 1000 * f * (1 - 1000 * f).exp(),
}


def load_fitted(directory, name, matrix=None):
    laplacian = graphs.LAPLACIANS[name](directory)
    return graphs.fit_graph(directory, name, laplacian, matrix)


def load_molecules(directory, name, matrix=None):
    dataset = TUDataset(directory / "TU", name, MMFWavelets(matrix))
    return Batch.from_data_list(list(dataset[:: len(dataset) // 128][:128]))


def load_peptides(directory, entries_per_node=None):
    """Return 128 graphs of Peptides-func, evenly spaced through the dataset."""
    with np.load(directory / "Peptides/peptides_func.npz") as file:
        bonds = torch.tensor(file["bonds"].astype(int))
        bonds = bonds.split(file["num_bonds"].tolist(), dim=1)
        pairs = list(zip(bonds, file["num_nodes"].tolist(), strict=True))
    molecules = [
        Data(edge_index=to_undirected(index), num_nodes=size)
        for index, size in pairs[:: len(pairs) // 128][:128]
    ]
    transform = MMFWavelets(entries_per_node=entries_per_node)
    return Batch.from_data_list([*map(transform, molecules)])


def measure_milliseconds(implementations):
    return [1e3 * t for t in measure_median_times(implementations, 0.4).values()]


def apply_pair(analyze, synthesize, x):
    return synthesize(analyze(x))


def measure_transform(directory, device):
    """Time Wᵀ and then W. A dense Fourier basis costs the same as the dense W."""
    loaders = dict.fromkeys(["Minnesota roads", "Cora", "PubMed"], load_fitted)
    for name, load in (loaders | {"NCI1": load_molecules}).items():
        pairs = {}
        for matrix in None, "diffusion":
            basis = WaveletBasis.from_data(load(directory, name, matrix)).to(device)
            pairs[matrix] = basis.analyze, basis.synthesize
            if matrix is None and basis.num_nodes < BUILT_SIZE:
                w = basis.wavelets(range(basis.num_nodes))
                pairs["csr"] = w.T.contiguous().to_sparse_csr().mm, w.to_sparse_csr().mm
                pairs["dense"] = w.T.mm, w.mm
        for channels in CHANNELS:
            x = torch.randn(basis.num_nodes, channels, device=device)
            calls = {k: functools.partial(apply_pair, *v, x) for k, v in pairs.items()}
            ours, *built, paper = measure_milliseconds(calls)
            yield name, channels, ours, paper, *(built or [None, None])


def iterate_chebyshev_sums(shift, coefficients, x):
    """Yield the partial sums of Σ cₖ Tₖ(shift) x, which overwrite each other."""
    previous = x
    current = shift @ x
    total = coefficients[0] * x
    for coefficient in coefficients[1:]:
        yield total.add_(current, alpha=coefficient)
        following = torch.addmm(previous, shift, current, beta=-1, alpha=2)
        previous, current = current, following


def list_error_cases(directory):
    """Yield the name, the basis and the Laplacian of each graph."""
    tuned = {name: graphs.LAPLACIANS[name] for name in ("Minnesota roads", "Cora")}
    for name, load in (tuned | graphs.HELD_OUT_LAPLACIANS).items():
        laplacian = load(directory)
        data = graphs.fit_graph(directory, name, laplacian)
        yield name, WaveletBasis.from_data(data), laplacian
    factors = nx.cycle_graph(24), nx.random_labeled_tree(90, seed=0)
    laplacian = sparse.kronsum(*map(graphs.from_networkx, factors[::-1]))
    yield "cycle × tree", WaveletBasis.from_product(ProductGraph(*factors)), laplacian


def measure_errors(directory, _device):
    """An asterisk marks a result that the wavelets computed."""
    for name, basis, laplacian in list_error_cases(directory):
        frequency, vectors = torch.linalg.eigh(torch.from_numpy(laplacian.toarray()))
        x = torch.randn(basis.num_nodes, 32)
        cells = []
        for response in RESPONSES.values():
            exact = vectors @ (response(frequency)[:, None] * (vectors.T @ x.double()))
            actual = basis.filter(x, response)
            gain = response(basis.frequency)[:, None]
            is_wavelets = actual.allclose(basis.synthesize(gain * basis.analyze(x)))
            error = graphs.compute_error(actual, exact)
            cells.append(f"{100 * error:.2f}" + "*" * is_wavelets)
        yield name, basis.num_nodes, *cells


def measure_filter(directory, _device):
    """The polynomial has the lowest degree at which it is as exact as the wavelets."""
    import pygsp

    def compute_gain(frequency):
        return 1 / (1 + 1000 * frequency)

    series = np.polynomial.Chebyshev.interpolate(compute_gain, 1000, [0, 2]).coef
    for name in "Minnesota roads", "Cora", "2D kNN", "64 × 64 grid", "PubMed":
        laplacian = graphs.LAPLACIANS[name](directory)
        data = load_fitted(directory, name)
        basis = WaveletBasis.from_data(data)
        x = torch.randn(data.num_nodes, 32)
        sample = x[:, :8].contiguous()
        exact = graphs.solve_exactly(laplacian, 1000, sample)
        error = graphs.compute_error(basis.filter(sample, compute_gain), exact)
        shift = sparse.csr_array(laplacian - sparse.eye_array(len(x)), dtype="float32")
        arrays = shift.indptr, shift.indices, shift.data
        shift = torch.sparse_csr_tensor(*arrays, shift.shape)
        sums = enumerate(iterate_chebyshev_sums(shift, series, sample), 1)
        degree = next(k for k, y in sums if graphs.compute_error(y, exact) <= error)
        adjacency = sparse.csr_matrix(laplacian < 0, dtype=float)
        graph = pygsp.graphs.Graph(adjacency, lap_type="normalized")
        graph.estimate_lmax("bounds")
        apply_pygsp = pygsp.filters.Filter(graph, compute_gain).filter
        calls = {
            "ours": functools.partial(basis.filter, x, compute_gain),
            "torch": functools.partial(apply_chebyshev, shift, series[: degree + 1], x),
            "pygsp": functools.partial(apply_pygsp, x.numpy(), order=degree),
        }
        ours, *others = measure_milliseconds(calls)
        start = time.perf_counter()
        WaveletBasis.from_data(data).filter(x, compute_gain)
        first = 1e3 * (time.perf_counter() - start)
        yield name, error, degree, ours, *others, min(others) / ours, first


def apply_chebyshev(shift, coefficients, x):
    *_, total = iterate_chebyshev_sums(shift, coefficients, x)
    return total


def build_network_steps(data, *, channels, depth, device):
    """The basis of a batch is read in each step, and that of a fixed graph once."""
    data = data.to(device)
    x = torch.randn(data.num_nodes, channels, device=device)
    is_fixed = not isinstance(data, Batch)
    read_basis = functools.partial(WaveletBasis.from_data, data)
    if is_fixed:
        read_basis = functools.cache(read_basis)

    def build_network_step(build_layer, read_graph):
        layers = [build_layer(channels, channels) for _ in range(depth)]

        def run_network(x):
            graph = read_graph()
            for layer in layers[:-1]:
                x = layer(x, graph).relu()
            return layers[-1](x, graph)

        return build_step(run_network, x, torch.nn.ModuleList(layers).to(device), x)

    build_gcn = functools.partial(GCNConv, cached=is_fixed)
    return {
        "ours": build_network_step(WaveletConv, read_basis),
        "gcn": build_network_step(build_gcn, lambda: data.edge_index),
    }


def measure_layer(directory, device):
    cases = {name: (load_fitted(directory, name), 1) for name in ("Cora", "PubMed")}
    for name in "NCI1", "PROTEINS":
        cases[f"128 of {name}"] = load_molecules(directory, name), 4
    cases["128 peptides"] = load_peptides(directory), 4
    cases["Cora, 16 entries"] = MMFWavelets(entries_per_node=16)(cases["Cora"][0]), 1
    cases["128 peptides, 16 entries"] = load_peptides(directory, 16), 4
    for name, (data, depth) in cases.items():
        for channels in CHANNELS:
            steps = build_network_steps(
                data, channels=channels, depth=depth, device=device
            )
            ours, gcn = measure_milliseconds(steps)
            yield name, depth, channels, ours, gcn, gcn / ours


def measure_host_time(step):
    """Return the milliseconds outside torch's operators, which a GPU would run."""
    with torch.profiler.profile() as profile:
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
    events = [event for event in profile.events() if event.key.startswith("aten::")]
    return 1e3 * seconds - sum(event.self_cpu_time_total for event in events) / 1e3


def measure_portable(directory, _device):
    """One layer of 32 channels on the CPU, with the backend of other devices."""
    batches = load_molecules(directory, "NCI1"), load_peptides(directory)
    for name, batch in zip(["NCI1", "peptides"], batches, strict=True):
        steps = build_network_steps(batch, channels=32, depth=1, device="cpu")
        with use_backend("torch"):
            total, gcn = measure_milliseconds(steps)
            host = statistics.median(measure_host_time(steps["ours"]) for _ in range(5))
        yield f"128 of {name}", host, total, gcn


TABLES = {
    "transform": (measure_transform, "graph|channels|ms|paper's basis|CSR W|dense W"),
    "errors": (measure_errors, "|".join(["graph", "nodes", *RESPONSES])),
    "filter": (
        measure_filter,
        "graph|error|degree|ms|Chebyshev|PyGSP|speed-up|first call",
    ),
    "layer": (measure_layer, "graph|layers|channels|WaveletConv|GCNConv|speed-up"),
    "portable": (measure_portable, "batch|host, ms|total|GCNConv"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a writable dataset directory")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=[*TABLES])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    for measure, header in map(TABLES.get, args.only):
        print_table(header.split("|"), measure(args.data, args.device))
