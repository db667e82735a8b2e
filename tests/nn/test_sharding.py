"""On a DTensor, each layer gives the outputs and gradients of one process."""

import copy
import datetime
import functools
import itertools
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
    init_device_mesh,
)
from torch.testing import assert_close
from torch_geometric import nn as pyg

from tests.networks import MODELS, SHAPE, C, Model, build_model, sample_product
from tests.oracles import sample_graph
from tests.test_docs import ROOT
from torch_geometric_product import Factor, ProductGraph, WaveletBasis, use_backend
from torch_geometric_product.models import ProductGNN
from torch_geometric_product.nn import (
    AnisotropicConv,
    AxisModule,
    ProductConv,
    ProductPool,
    WaveletConv,
)

pytestmark = pytest.mark.skipif(not dist.is_gloo_available(), reason="needs gloo")


class ComputedFactor(torch.nn.Module):
    """Creates a factor in each call, from weights that are not a parameter."""

    def __init__(self):
        super().__init__()
        self.conv = AnisotropicConv(C, 3)
        self.logits = torch.nn.Parameter(torch.randn(5, 5))

    def forward(self, x, _):
        time = Factor.path(None, directed=True)
        return self.conv(x, ProductGraph(self.logits.softmax(0), time))


class EdgeCall(torch.nn.Module):
    """Calls a layer with the product's edges, and learns their weights."""

    def __init__(self, conv):
        super().__init__()
        self.conv, self.data = conv, sample_product().to_data()
        self.weight = torch.nn.Parameter(self.data.edge_weight)

    def forward(self, x, basis):
        index, coord = self.data.edge_index, self.data.node_coord
        if basis is not None:
            return self.conv(x, index, self.weight.abs(), basis=basis)
        return self.conv(x, index, self.weight, node_coord=coord)


def build_wavelet_model(*args, **options):
    basis = WaveletBasis.from_product(sample_product())
    return Model(WaveletConv(C, 3, *args, **options), basis)


def iterate_grid_models():
    """Yield the name of each model, and the model, for signals ``[..., 5, 3, C]``."""
    for name in MODELS:
        if name not in ("product_pool", "product_forecaster", "wavelet"):
            yield name, build_model(name)
    gru = AxisModule(torch.nn.GRU(C, C, batch_first=True))
    recurrent = ProductConv([gru, pyg.GATConv(C, C)], "composition")
    isotropic = AnisotropicConv(C, 3, isotropic=True, dilation=2, normalization="rw")
    shared = ProductConv([pyg.GCNConv(C, C)] * 2)
    graph_level = ProductConv([pyg.GCN(C, C, 2, norm="graph_norm"), None])
    for name, model in {
        "shared": Model(shared, sample_product()),
        "graph_level": Model(graph_level, ProductGraph.grid(*SHAPE)),
        "recurrent": Model(recurrent, sample_product()),
        "isotropic_learnable": Model(isotropic, sample_product(learnable=True)),
        "wavelet_merged": build_wavelet_model(use_level=True),
        "wavelet_diagonal": build_wavelet_model("diagonal", 15),
        "wavelet_full": build_wavelet_model("full", 15),
    }.items():
        yield name, model.double()


def gather_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_model(name, model, shape, mesh, placements, prepare=lambda model: model):
    x = torch.randn(*shape, C, dtype=torch.float64, requires_grad=True)
    expected = model(x)
    grad = torch.randn_like(expected)
    expected_grads = torch.autograd.grad(expected, [x, *model.parameters()], grad)

    model = prepare(copy.deepcopy(model))
    shard = distribute_tensor(x.detach(), mesh, placements).requires_grad_()
    y = model(shard)
    assert y.placements == shard.placements
    assert all(parameter.is_leaf for parameter in model.parameters())
    y.backward(distribute_tensor(grad, mesh, placements))
    with torch.no_grad():
        results = y, model(shard), shard.grad, *(p.grad for p in model.parameters())
    assert_close(
        [gather_tensor(result) for result in results],
        [expected, expected, *expected_grads],
        msg=lambda message: f"{name}, {shape}, {placements}: {message}",
    )


def check_each_dimension(mesh):
    """Shards are uneven, and the third of three processes has none of two samples."""
    for (name, model), dim in itertools.product(iterate_grid_models(), range(3)):
        check_model(name, model, (2, *SHAPE), mesh, [Shard(dim)])
    computed = Model(ComputedFactor(), None).double()
    for dim in range(4):
        check_model("computed", computed, (2, 1, 5, 4), mesh, [Shard(dim)])


def check_distributed_parameters(mesh):
    for name, model in iterate_grid_models():
        if name != "recurrent":  # distribute_module does not support a GRU
            check_model(
                name,
                model,
                SHAPE,
                mesh,
                [Shard(0)],
                lambda m: distribute_module(m, mesh),
            )


def check_computed_factor_of_distributed_parameters(mesh):
    prepare = functools.partial(distribute_module, device_mesh=mesh)
    model = Model(ComputedFactor(), None).double()
    check_model("computed", model, (5, 4), mesh, [Shard(0)], prepare)


def check_parameters_of_the_first_process(mesh):
    @torch.no_grad()
    def perturb_parameters(model):
        for parameter in model.parameters():
            parameter.add_(dist.get_rank())
        return model

    model = build_model("anisotropic_learnable")
    check_model("rank", model, SHAPE, mesh, [Shard(1)], perturb_parameters)


def check_other_products(mesh):
    """Some processes hold no part of an axis, or of any other dimension."""
    for shape in [(7,), (1, 4), (2, 3, 4)]:
        graph, count = sample_graph(*shape), len(shape)
        options = {"terms": "total", "bidirectional": True}
        models = (
            Model(
                AnisotropicConv(C, 3, 2, count, **options),
                graph,
            ),
            Model(ProductConv([pyg.GATConv(C, C) for _ in shape]), graph),
            Model(ProductConv([pyg.GCNConv(C, C) for _ in shape], "tree"), graph),
            Model(
                WaveletConv(C, 3, num_factors=count), WaveletBasis.from_product(graph)
            ),
        )
        for model, dim in itertools.product(models, range(count)):
            check_model(repr(model.conv), model.double(), shape, mesh, [Shard(dim)])


def check_calls_on_whole_graphs(mesh):
    mask = torch.arange(15).view(SHAPE) % 4 > 0
    subgraph = sample_product(learnable=True).subgraph(mask)
    basis = WaveletBasis.from_product(sample_product())
    wavelet_conv = WaveletConv(C, 3, local_conv=pyg.GCNConv(C, 3))
    for name, model, shape in [
        ("subgraph", Model(AnisotropicConv(C, 3), subgraph), (4, *SHAPE)),
        ("flat", build_model("anisotropic"), (4, 15)),
        ("edge_index", Model(EdgeCall(AnisotropicConv(C, 3)), None), (4, 15)),
        ("local_conv", Model(EdgeCall(wavelet_conv), basis), (4, 15)),
    ]:
        check_model(name, model.double(), shape, mesh, [Shard(0)])
        with pytest.raises(ValueError, match="sharded along its nodes"):
            model(distribute_tensor(torch.randn(*shape, C).double(), mesh, [Shard(1)]))


def check_errors(mesh):
    graph, x = ProductGraph.grid(*SHAPE), torch.randn(2, *SHAPE, C)
    conv, shard = AnisotropicConv(C, C), distribute_tensor(x, mesh, [Shard(1)])
    options = {"shape": x.shape, "stride": x.stride()}
    short = DTensor.from_local(x[:, :1], mesh, [Shard(1)], **options)
    gin = pyg.GINConv(pyg.MLP([C, C, C]))
    gcns, logits = [pyg.GCNConv(C, C)] * 2, torch.nn.Parameter(torch.rand(5, 5))
    stale = ProductGraph(logits.softmax(0), Factor.path(3))
    torch.nn.init.zeros_(logits)
    per_sample = ProductGraph(torch.rand(2, 5, 5), Factor.path(3))
    for layer, signal, argument, message in [
        (conv, distribute_tensor(x, mesh, [Shard(3)]), graph, "placement Shard"),
        (conv, DTensor.from_local(x, mesh, [Partial()]), graph, "placement Partial"),
        (conv, shard, ProductGraph.grid(4, 3), r"x has shape \[2, 5, 3, 4\]"),
        (conv, short, graph, "split x as torch.chunk does"),
        (conv, shard, per_sample, "a matrix for each sample"),
        (AnisotropicConv(-1, C), shard, graph, "pass in_channels"),
        (AnisotropicConv(C, C, off_axis=True), shard, graph, "off-axis edges"),
        (ProductConv([gin, None]), shard, graph, "BatchNorm"),
        (ProductConv(gcns, act=pyg.LayerNorm(C)), shard, graph, "only one shard"),
        (conv, shard, stale, "have since changed"),
        (ProductGNN(C, C, 1), shard, graph, "x is a DTensor"),
        (distribute_module(AnisotropicConv(C, C), mesh), x, graph, "a parameter is"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            layer(signal, argument)
    for function in (
        ProductPool(graph, [2, 1]),
        WaveletBasis.from_product(graph).analyze,
    ):
        with pytest.raises(TypeError, match="x is a DTensor"):
            function(shard)


def check_graphs_that_differ_between_processes(mesh):
    rank = mesh.get_local_rank()
    x = distribute_tensor(torch.randn(2, *SHAPE, C), mesh, [Shard(1)])
    chain = [Factor.path, Factor.cycle][rank](5)
    weighted = Factor(Factor.path(5).edge_index, torch.full((8,), 1.0 + rank))
    for factor in (chain, weighted):
        graph = ProductGraph(factor, Factor.path(3))
        with pytest.raises(ValueError, match="different values of the graph"):
            AnisotropicConv(C, C)(x, graph)
    basis = WaveletBasis.from_product(ProductGraph(chain, Factor.path(3)))
    with pytest.raises(ValueError, match="different values of basis"):
        WaveletConv(C, C)(x, basis)


def check_two_mesh_dimensions(_):
    mesh = init_device_mesh("cpu", (2, 2))
    others = Shard(0), Shard(1), Shard(2), Replicate()
    for name, other in itertools.product(("isotropic", "wavelet_product"), others):
        check_model(name, build_model(name), (1, *SHAPE), mesh, [other, Shard(1)])
    basis = WaveletBasis.from_product(sample_graph(12, 9))
    model = Model(WaveletConv(C, 3), basis).double()
    check_model("uneven", model, (4, 12, 9), mesh, [Shard(1), Shard(2)])


def check_portable_backend(mesh):
    names = "anisotropic_learnable", "dense_learnable", "product", "wavelet_product"
    with use_backend("torch"):
        for name, dim in itertools.product(names, range(3)):
            check_model(name, build_model(name), (2, *SHAPE), mesh, [Shard(dim)])


CHECKS = {
    2: [
        check_each_dimension,
        check_distributed_parameters,
        check_computed_factor_of_distributed_parameters,
        check_errors,
        check_graphs_that_differ_between_processes,
    ],
    3: [
        check_each_dimension,
        check_portable_backend,
        check_other_products,
        check_calls_on_whole_graphs,
        check_parameters_of_the_first_process,
    ],
    4: [check_two_mesh_dimensions],
}


def run_worker(rank, world_size, directory):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        (directory / "store").as_uri(),
        datetime.timedelta(minutes=5),
        world_size,
        rank,
    )
    mesh = init_device_mesh("cpu", (world_size,))
    for check in CHECKS[world_size]:
        torch.manual_seed(0)
        check(mesh)
    dist.destroy_process_group()


@pytest.mark.parametrize("world_size", CHECKS)
def test_processes_agree_with_one_process(world_size, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_worker, (world_size, tmp_path), world_size)


def test_the_example_denoises_under_torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    options = "--local-addr", "127.0.0.1", ROOT / "examples/sharded.py", "--size", "15"
    output = subprocess.check_output([sys.executable, *launcher, *options], text=True)
    assert float(output.split()[-1]) < 0.25 / 2  # half of the noise's variance
