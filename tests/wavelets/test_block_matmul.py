"""The block kernel against a dense product, on runs of blocks of mixed sizes."""

import importlib

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torch_geometric_product import ops

KERNELS = importlib.import_module("torch_geometric_product.ops.block_matmul._numba")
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
