"""The product models under ONNX export, torch.export, torch.compile and FSDP2."""

import copy

import onnxruntime
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.export import Dim
from torch.testing import assert_close

from tests.oracles import randomize_parameters
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.models import (
    MatrixCompletion,
    ProductForecaster,
    ProductGNN,
)


def build_forecaster(**options):
    model = ProductForecaster(
        num_nodes=6,
        steps=5,
        horizon=3,
        channels=2,
        calendar=(4, 3),
        covariate_channels=1,
        quantiles=(0.1, 0.5, 0.9),
        hidden_channels=4,
        num_layers=1,
        **options,
    )
    return randomize_parameters(model).float().eval()


def sample_forecaster_inputs(model, batch_size):
    x = torch.randn(batch_size, 5, 6, 2)
    inputs = {
        "x": x.masked_fill(torch.rand_like(x) < 0.2, torch.nan),
        "time": torch.arange(batch_size) * 5 - 6,
        "mask": torch.rand(batch_size, 5, 6, 1) < 0.6,
        "covariates": torch.randn(batch_size, 8, 1, 1),
    }
    if model.dynamic_graph:
        inputs["graph"] = torch.randn(batch_size, 5, 6, 6).relu()
    return inputs


def get_dynamic_batch(inputs):
    batch = Dim("batch")
    return {name: {0: batch} for name in inputs}


def export_to_onnx(model, inputs, dynamic_shapes):
    """Return a function that runs the model in ONNX Runtime."""
    program = torch.onnx.export(
        model, kwargs=inputs, dynamic_shapes=dynamic_shapes, verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run_session(**inputs):
        arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
        return torch.from_numpy(session.run(None, arrays)[0])

    return run_session


def export_program(model, inputs, dynamic_shapes):
    return torch.export.export(
        model, (), inputs, dynamic_shapes=dynamic_shapes
    ).module()


def compile_model(model, inputs, dynamic_shapes):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, dynamic=True, backend="eager")


@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (export_to_onnx, {"dynamic_graph": True}),
        (export_program, {"graph": Factor.cycle(6, directed=True)}),
        (compile_model, {"dynamic_graph": True}),
    ],
)
def test_traced_forecaster_is_right_at_every_batch_size(convert, options):
    model = build_forecaster(**options)
    example = sample_forecaster_inputs(model, 3)
    run_traced = convert(model, example, get_dynamic_batch(example))
    for batch_size in (5, 2, 1):
        inputs = sample_forecaster_inputs(model, batch_size)
        assert_close(run_traced(**inputs), model(**inputs), rtol=1e-4, atol=1e-4)
    if convert is not export_to_onnx:  # ONNX has no assertion
        inputs["covariates"][0, 0] = torch.nan
        with pytest.raises(RuntimeError, match="covariates holds NaN"):
            run_traced(**inputs)


def sample_ratings(rating_count, query_count):
    def sample_pairs(count):
        return torch.stack([torch.randint(size, (count,)) for size in (7, 11)])

    return {
        "edge_index": sample_pairs(rating_count),
        "rating": torch.rand(rating_count) * 5,
        "edge_label_index": sample_pairs(query_count),
    }


def test_exported_matrix_completion_takes_any_ratings_and_queries():
    graph = ProductGraph(Factor.cycle(7), Factor.path(11))
    model = MatrixCompletion(graph, rank=3, degree=1).eval()
    shapes = {
        "edge_index": {1: Dim.DYNAMIC},
        "rating": {0: Dim.DYNAMIC},
        "edge_label_index": {1: Dim.DYNAMIC},
    }
    run_exported = export_to_onnx(model, sample_ratings(20, 4), shapes)
    for counts in ((200, 30), (1, 1)):
        inputs = sample_ratings(*counts)
        assert_close(run_exported(**inputs), model(**inputs), rtol=1e-4, atol=1e-4)


class GraphModel(torch.nn.Module):
    def __init__(self, gnn, product):
        super().__init__()
        self.gnn = gnn
        self.product = product

    def forward(self, x):
        return self.gnn(x, self.product)


def test_exported_product_gnn_takes_a_masked_grid():
    mask = torch.rand(4, 5) < 0.7
    graph = ProductGraph.grid(4, 5).subgraph(mask)
    model = GraphModel(ProductGNN(3, 4, 1, 2, layer="tree"), graph).eval()
    example = {"x": torch.randn(2, 4, 5, 3)}
    run_exported = export_to_onnx(model, example, get_dynamic_batch(example))
    for batch_size in (5, 1):
        x = torch.randn(batch_size, 4, 5, 3).where(mask[..., None], torch.nan)
        assert_close(run_exported(x=x), model(x), rtol=1e-4, atol=1e-4)


@pytest.fixture
def mesh(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_forecaster_trains_under_fully_shard(mesh):
    model = build_forecaster(graph=Factor.cycle(6)).train()
    reference = copy.deepcopy(model)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    inputs = sample_forecaster_inputs(model, 2)
    target = torch.randn(2, 3, 6, 2)
    for module in (model, reference):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(2):
            module.loss(module(**inputs), target).backward()
            optimizer.step()
    actual = [parameter.full_tensor() for parameter in model.parameters()]
    assert_close(actual, list(reference.parameters()))
