"""Mini-batches and filters of wavelets on another device."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch

from tests.devices.simulation import record_operators
from tests.wavelets.graphs import build_random_graph
from torch_geometric_product import WaveletBasis
from torch_geometric_product.nn import WaveletConv
from torch_geometric_product.ops.block_matmul import _torch as merging
from torch_geometric_product.transforms import MMFWavelets

pytestmark = pytest.mark.devices("cuda", "mps")


def build_batch():
    graphs = map(build_random_graph, (9, 60, 23, 40, 1))
    return Batch.from_data_list([*map(MMFWavelets(), graphs)])


@pytest.mark.simulated_device
def test_batch_needs_one_synchronization_and_few_launches(device, monkeypatch):
    monkeypatch.setattr(merging, "_MIN_BUCKET_ENTRIES", 4000)  # gives two buckets
    batch = build_batch()
    conv = WaveletConv(4, 4)
    x = torch.randn(batch.num_nodes, 4)
    expected = conv(x, WaveletBasis.from_data(batch))
    conv.to(device)
    batch.to(device)
    x = x.to(device).requires_grad_()
    with record_operators() as reading:
        basis = WaveletBasis.from_data(batch)
    with record_operators() as layer:
        y = conv(x, basis)
        torch.autograd.grad(y, [x, *conv.parameters()], y)
    assert_close(y.cpu(), expected)
    assert layer.synchronizations == []
    if device.type == "cuda":
        assert len(reading.synchronizations) == 1, reading.synchronizations
        assert len(layer.launches) <= 60, layer.launches


@pytest.mark.parametrize("rate", [3, 1000, 30_000])
def test_filter_equals_that_of_the_cpu(rate, device):
    def compute_gain(frequency):
        return 1 / (1 + rate * frequency)

    basis = WaveletBasis.from_data(build_batch())
    x = torch.randn(basis.num_nodes, 2)
    expected = basis.filter(x, compute_gain)
    actual = basis.to(device).filter(x.to(device), compute_gain)
    assert_close(actual.cpu(), expected, atol=1e-3, rtol=0)
