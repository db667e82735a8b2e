"""The block kernel against a dense product, on runs of blocks of mixed sizes."""

import importlib

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch

from tests.wavelets.graphs import get_fitted_graph, multiply_stages, read_basis
from torch_geometric_product import ops, use_backend

KERNELS = importlib.import_module("torch_geometric_product.ops.block_matmul._numba")
merging = importlib.import_module("torch_geometric_product.ops.block_matmul._torch")
# The sizes 1 and 3 have as many rows as two pairs.
SIZES = [2] * 300 + [1, 3, 2, 2] + [2] * 21 + [9, 2, 3, 1, 2] + [2] * 64


@pytest.mark.parametrize("width", [1, 8, 13, 16, 32, 45])
@pytest.mark.parametrize("num_nodes", [20, 90])  # with and without the buffer
@pytest.mark.parametrize("task_count", [1, 4])
def test_kernel_equals_the_dense_product(width, num_nodes, task_count, monkeypatch):
    monkeypatch.setattr(KERNELS, "count_tasks", lambda _: task_count)
    monkeypatch.setattr(torch, "get_num_threads", lambda: min(task_count, 2))
    rng = np.random.default_rng(0)
    w = np.eye(num_nodes)
    node_stacks, values = [], []
    for size in SIZES:
        nodes = rng.choice(num_nodes, size, replace=False)
        block = -np.linalg.qr(rng.normal(size=(size, size)))[0][::-1]  # not symmetric
        w[:, nodes] = w[:, nodes] @ block
        node_stacks.append(nodes[None])
        values.append(block)
    stage = np.arange(len(SIZES))
    blocks = ops.Blocks.from_stacks(
        num_nodes, nodes=node_stacks, values=values, stage=stage, dtype=np.float32
    )
    x, w = torch.randn(num_nodes, width), torch.from_numpy(w).float()
    assert_close(ops.block_matmul(blocks, x, 0, False), w @ x)
    assert_close(ops.block_matmul(blocks, x, 0, True), w.T @ x)


@pytest.mark.parametrize("min_bucket_entries", [0, 2**22])
def test_portable_buckets_keep_graphs_apart(min_bucket_entries, monkeypatch):
    monkeypatch.setattr(merging, "_MIN_BUCKET_ENTRIES", min_bucket_entries)
    graphs = [get_fitted_graph(size) for size in (9, 0, 40, 1, 23, 3, 40)]
    w = torch.block_diag(*map(multiply_stages, graphs))
    basis = read_basis(Batch.from_data_list(graphs))
    x = torch.randn(2, len(w), 3, dtype=torch.float64)
    expected = torch.stack([w.T @ x, w @ x])
    x[:, :9] = torch.nan
    with use_backend("torch"):
        actual = torch.stack([basis.analyze(x), basis.synthesize(x)])
    assert_close(actual[:, :, 9:], expected[:, :, 9:])


def test_backward_pass_uses_the_backend_of_the_forward_pass():
    data = get_fitted_graph()
    x = torch.randn(23, 2, dtype=torch.float64, requires_grad=True)
    y = read_basis(data).analyze(x)
    with use_backend("torch"):
        y.backward(x.detach())
    assert_close(x.grad, multiply_stages(data) @ x)


@pytest.mark.parametrize("shape", [(1, 3), (1, 32), (2, 45)])
@pytest.mark.parametrize("task_count", [2, 5, 40])
def test_tasks_split_the_graphs_of_a_batch(shape, task_count, monkeypatch):
    monkeypatch.setattr(KERNELS, "count_tasks", lambda _: task_count)
    graphs = [get_fitted_graph(size) for size in (0, 9, 40, 0, 1, 23)]
    w = torch.block_diag(*map(multiply_stages, graphs))
    basis = read_basis(Batch.from_data_list(graphs))
    x = torch.randn(shape[0], len(w), shape[1], dtype=torch.float64)
    assert_close(basis.analyze(x), w.T @ x)
    assert_close(basis.synthesize(x), w @ x)
