"""The choice of a backend, and what the portable one allocates and launches."""

import threading

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data

from torch_geometric_product import Factor, ProductGraph, WaveletBasis, use_backend
from torch_geometric_product.nn import AnisotropicConv
from torch_geometric_product.ops import get_backend
from torch_geometric_product.ops.block_matmul import _torch as merging
from torch_geometric_product.transforms import MMFWavelets

X = torch.zeros(1)


def test_innermost_block_applies():
    with use_backend("torch"):
        with use_backend("numba"):
            assert get_backend(X).name == "numba"
            assert get_backend(X.to("meta")).name == "torch"
        assert get_backend(X).name == "torch"
    with (
        pytest.raises(ValueError, match="'numba', 'torch', 'triton'"),
        use_backend("c"),
    ):
        pass


def test_overlapping_blocks_restore_the_default():
    entered, may_exit = threading.Event(), threading.Event()

    def hold_block():
        with use_backend("torch"):
            entered.set()
            may_exit.wait()

    thread = threading.Thread(target=hold_block)
    thread.start()
    entered.wait()
    with use_backend("torch"):
        may_exit.set()
        thread.join()
        assert get_backend(X).name == "torch"
    assert get_backend(X).name == "numba"


@pytest.mark.parametrize("axis", [0, 1])
def test_portable_step_allocates_at_most_16_signals(axis):
    road = Factor(torch.randint(200, (2, 800)), num_nodes=200)
    graph = ProductGraph(*[road, Factor.path(12, directed=True)][:: -1 if axis else 1])
    conv = AnisotropicConv(32, 32)
    x, grad = torch.randn(2, 4, *graph.shape, 32)
    with use_backend("torch"):
        conv(x.requires_grad_(), graph)
        with torch.profiler.profile(profile_memory=True) as profile:
            conv(x, graph).backward(grad)
    events = profile.profiler.kineto_results.events()
    assert 2 <= sum(max(event.nbytes(), 0) for event in events) / x.nbytes <= 16


@pytest.mark.parametrize("launch_cost", [0, 2**18])
def test_sparse_merged_stages_equal_the_blocks(launch_cost, monkeypatch):
    data = Data(
        edge_index=ProductGraph.grid(12, 11).to_data().edge_index, num_nodes=132
    )
    basis, x = WaveletBasis.from_data(MMFWavelets()(data)), torch.randn(2, 132, 3)
    expected = basis.analyze(x), basis.synthesize(x)
    monkeypatch.setattr(merging, "_DENSE_LAUNCHES", 0)
    monkeypatch.setattr(merging, "_CPU_LAUNCH_COST", launch_cost)
    with use_backend("torch"):
        assert_close((basis.analyze(x), basis.synthesize(x)), expected)
    blocks = basis.axes[0].blocks
    (merged,) = blocks.operands.values()
    assert len(merged.matrices) <= (1 if launch_cost else blocks.stage.max() + 1)
