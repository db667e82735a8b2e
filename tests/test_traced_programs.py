"""A traced program is right for other lengths and inputs than those of its example."""

import onnxruntime
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch_geometric import nn as pyg

from tests.networks import sample_batch_basis
from tests.oracles import randomize_parameters, sample_factor, sample_graph
from torch_geometric_product import Factor, ProductGraph, WaveletBasis
from torch_geometric_product.models import (
    MatrixCompletion,
    ProductForecaster,
    ProductGNN,
    WaveletGraphClassifier,
    WaveletNodeClassifier,
)
from torch_geometric_product.nn import (
    AnisotropicConv,
    AxisModule,
    ProductConv,
    ProductPool,
)

C = 2
EXAMPLE_LENGTH = 12
LENGTHS = (13, 24, 8, 5, 3, 2, 1)


class Program(torch.nn.Module):
    """Calls ``function(*modules, *inputs)``."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function = function
        self.parts = torch.nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def call_layer(layer, graph, x):
    return layer(x, graph)


def call_pooled_layer(layer, pool, x):
    return pool.unpool(layer(pool(x), pool.graph), x)


def build_graph(directed):
    return ProductGraph(Factor.path(None, directed), sample_factor(4))


def build_layer_program(layer, directed=True):
    return Program(call_layer, layer, build_graph(directed))


def build_pool_program(stride, reduce, directed=True):
    pool = ProductPool(build_graph(directed), [stride, None], reduce)
    return Program(call_pooled_layer, AnisotropicConv(C, C, 1), pool)


ANY_LENGTH_PROGRAMS = {
    "dilated": lambda: build_layer_program(
        AnisotropicConv(C, C, dilation=[3, 1], bidirectional=[True, False])
    ),
    "undirected": lambda: build_layer_program(
        AnisotropicConv(C, C, dilation=[2, 1], normalization=[None, "rw"]), False
    ),
    "isotropic": lambda: build_layer_program(AnisotropicConv(C, C, isotropic=True)),
    "fused_convs": lambda: build_layer_program(
        ProductConv([pyg.GCNConv(C, C), pyg.SAGEConv(C, C)]), directed=False
    ),
    "generic_conv": lambda: build_layer_program(
        ProductConv([pyg.LEConv(C, C), pyg.LEConv(C, C)])
    ),
    "axis_module": lambda: build_layer_program(
        ProductConv([AxisModule(torch.nn.Conv1d(C, C, 3, padding=1), True), None])
    ),
    "causal_pool": lambda: build_pool_program(2, "mean"),
    "max_pool": lambda: build_pool_program(3, "max", directed=False),
}


def sample_series(length):
    return torch.randn(3, length, 4, C)


def create_onnx_function(program, inputs, dynamic_shapes=None):
    def run_session(*inputs):
        names = [entry.name for entry in session.get_inputs()]
        arrays = {name: z.numpy() for name, z in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, arrays)[0])

    exported = torch.onnx.export(
        program, inputs, dynamic_shapes=dynamic_shapes, verbose=False
    )
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    return run_session


def assert_same_output(function, program, *inputs):
    assert_close(function(*inputs), program(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ANY_LENGTH_PROGRAMS)
def test_exported_program_is_right_at_every_length(name):
    """ONNX drops the guards of the export, so there every length must be right."""
    program = ANY_LENGTH_PROGRAMS[name]().eval()
    inputs = (sample_series(EXAMPLE_LENGTH),)
    exported = torch.export.export(
        program, inputs, dynamic_shapes=(({1: Dim.DYNAMIC},),)
    )
    run_onnx = create_onnx_function(exported, inputs)
    module = exported.module()
    for length in LENGTHS:
        x = sample_series(length)
        assert_same_output(run_onnx, program, x)
        try:
            y = module(x)
        except AssertionError as error:
            if length > EXAMPLE_LENGTH or "Guard failed" not in str(error):
                raise
        else:
            assert_close(y, program(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["dilated", "fused_convs", "causal_pool"])
def test_compiled_program_is_right_at_every_length(name):
    program = ANY_LENGTH_PROGRAMS[name]().requires_grad_(False)
    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=True, backend="aot_eager")
    for length in (EXAMPLE_LENGTH, 25, 3):
        x = sample_series(length)
        torch._dynamo.maybe_mark_dynamic(x, 1)
        assert_same_output(compiled, program, x)


def build_forecaster():
    model = ProductForecaster(
        4, 5, 2, C, graph=sample_factor(4), calendar=(4, 3), covariate_channels=1
    )
    return Program(torch.nn.Module.__call__, model)


def sample_forecaster_inputs():
    mask = torch.rand(3, 5, 4, C) < 0.7
    x = sample_series(5).where(mask, torch.nan)
    return x, torch.randint(50, (3,)), mask, torch.randn(3, 7, 4, 1)


def sample_ratings():
    known = torch.ones(5, 6).nonzero()[torch.randperm(30)[:12]].t().contiguous()
    return known, 5 * torch.rand(12), torch.randint(5, (2, 7))


def call_node_classifier(model, basis, x, edge_index):
    return model(x, basis, edge_index=edge_index)


def call_graph_classifier(model, basis, x, edge_index, batch):
    return model(x, basis, batch, 2, edge_index=edge_index)


def sample_nodes_and_edges():
    return torch.randn(15, C), torch.randint(15, (2, 30))


def build_gnn_program(layer):
    graph = sample_graph(5, 4)
    if layer == "wavelet":
        graph = WaveletBasis.from_product(graph)
    return Program(call_layer, ProductGNN(C, 3, 1, 2, layer=layer), graph)


# Each model, and a function that samples all its inputs.
MODELS = {
    "forecaster": (build_forecaster, sample_forecaster_inputs),
    "matrix_completion": (
        lambda: Program(
            torch.nn.Module.__call__, MatrixCompletion(sample_graph(5, 6), rank=2)
        ),
        sample_ratings,
    ),
    "node_classifier": (
        lambda: Program(
            call_node_classifier,
            WaveletNodeClassifier(C, 3, 1, 2, local_conv=pyg.SAGEConv),
            sample_batch_basis(),
        ),
        sample_nodes_and_edges,
    ),
    "graph_classifier": (
        lambda: Program(
            call_graph_classifier,
            WaveletGraphClassifier(C, 3, 1, 2, local_conv=pyg.SAGEConv),
            sample_batch_basis(),
        ),
        lambda: (*sample_nodes_and_edges(), torch.randint(2, (15,)).sort().values),
    ),
} | {
    f"gnn_{layer}": (
        lambda layer=layer: build_gnn_program(layer),
        lambda: (sample_series(5),),
    )
    for layer in ("polynomial", "tree", "wavelet")
}


@pytest.mark.parametrize("name", MODELS)
def test_model_exports_to_onnx_with_each_of_its_inputs(name):
    build_program, sample_inputs = MODELS[name]
    program = build_program()
    randomize_parameters(program.parts[0]).float()
    run_onnx = create_onnx_function(program.eval(), sample_inputs())
    assert_same_output(run_onnx, program, *sample_inputs())
