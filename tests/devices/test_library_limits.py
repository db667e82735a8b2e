"""What the devices' libraries and torch's builds require, beyond the simulation."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.networks import assert_same_values
from torch_geometric_product import AdaptiveFactor, Factor, ProductGraph
from torch_geometric_product.nn import AnisotropicConv

IMPORT_WITHOUT_DISTRIBUTED = """
from importlib.machinery import ExtensionFileLoader

execute_module = ExtensionFileLoader.exec_module

def remove_distributed(loader, module):
    execute_module(loader, module)
    if module.__name__ == "torch._C":
        for name in ("_c10d", "_rpc", "_dist_autograd", "_faulty_agent"):
            delattr(module, f"{name}_init")

ExtensionFileLoader.exec_module = remove_distributed
import torch
from torch_geometric.nn import GCNConv

assert not torch.distributed.is_available()
GCNConv(2, 2)(torch.ones(2, 2), torch.tensor([[0], [1]]))
print("PyG works")
from torch_geometric_product import ProductGraph, models, nn, transforms, use_backend

with use_backend("torch"):
    nn.AnisotropicConv(2, 2)(torch.ones(3, 4, 2), ProductGraph.grid(3, 4))
"""


def sample_sparse_graph(duplicate_count=0):
    """A learnable factor that is too large for a dense matrix, and is not banded."""
    edge_index = torch.randperm(400)[Factor.cycle(400).edge_index]
    edge_index = torch.cat([edge_index, edge_index[:, :duplicate_count]], 1)
    weight = torch.nn.Parameter(torch.rand(edge_index.size(1)) + 0.5)
    return ProductGraph(Factor(edge_index, weight, 400))


def assert_step_matches_cpu(graph, device):
    def run_step(x):
        y = conv(x.requires_grad_(), graph)
        inputs = [x, *conv.parameters(), *graph.parameters()]
        return [y, *torch.autograd.grad(y.square().sum(), inputs)]

    conv = AnisotropicConv(3, 8, num_factors=graph.num_factors)
    x = torch.randn(2, *graph.shape, 3)
    expected = run_step(x.clone())
    conv.to(device)
    graph.to(device)
    assert_same_values(run_step(x.to(device)), expected)


@pytest.mark.devices("mps")
@pytest.mark.simulated_device
def test_output_does_not_depend_on_uninitialized_memory(device, monkeypatch):
    """In torch 2.13, baddbmm on MPS multiplies by beta=0 (pytorch/pytorch#187521)."""
    compute_baddbmm = torch.baddbmm

    def read_addend(addend, left, right, *, beta=1, alpha=1, out=None):
        if not addend.is_mps:
            return compute_baddbmm(addend, left, right, beta=beta, alpha=alpha, out=out)
        return torch.add(beta * addend, torch.bmm(left, right), alpha=alpha, out=out)

    monkeypatch.setattr(torch, "baddbmm", read_addend)
    low_rank = AdaptiveFactor(6, 2, low_rank=True)
    assert_step_matches_cpu(ProductGraph(torch.rand(8, 8), low_rank), device)


@pytest.mark.devices("cuda")
def test_csr_matrices_have_no_duplicate_entries(device, monkeypatch):
    """cuSPARSE does not guarantee correct results for duplicate column indices."""
    build_csr = torch.sparse_csr_tensor

    def build_checked_csr(ptr, col, value, shape, **options):
        row = torch.repeat_interleave(ptr.cpu().diff()).long()
        keys = row * shape[1] + col.cpu()
        assert len(keys.unique()) == len(keys)
        return build_csr(ptr, col, value, shape, **options)

    monkeypatch.setattr(torch, "sparse_csr_tensor", build_checked_csr)
    assert_step_matches_cpu(sample_sparse_graph(duplicate_count=5), device)


@pytest.mark.devices("cuda")
def test_deterministic_mode_avoids_cusparse(device, monkeypatch):
    """torch calls CUSPARSE_SPMM_CSR_ALG2, which is not deterministic."""
    monkeypatch.delattr(torch, "sparse_csr_tensor")
    torch.use_deterministic_algorithms(True)
    try:
        assert_step_matches_cpu(sample_sparse_graph(), device)
    finally:
        torch.use_deterministic_algorithms(False)


def test_sharded_layer_communicates_only_within_its_mesh(monkeypatch):
    """A collective on the default group blocks if a rank is outside the mesh."""

    def gather_objects(output, value, group=None):
        assert group is not None, "all_gather_object uses the default process group"
        output[:] = [value] * len(output)

    monkeypatch.setattr(dist, "all_gather_object", gather_objects)
    dist.init_process_group("fake", rank=0, world_size=3, store=FakeStore())
    try:
        mesh = DeviceMesh("cpu", [0, 1])
        x = DTensor.from_local(torch.randn(1, 4, 5, 3), mesh, [Shard(0)])
        assert AnisotropicConv(3, 3)(x, ProductGraph.grid(4, 5)).shape == x.shape
    finally:
        dist.destroy_process_group()


def test_package_works_without_torch_distributed():
    command = [sys.executable, "-W", "ignore", "-c", IMPORT_WITHOUT_DISTRIBUTED]
    result = subprocess.run(command, capture_output=True, text=True)
    if "PyG works" not in result.stdout:
        pytest.skip("PyG itself needs torch.distributed")
    assert result.returncode == 0, result.stderr
