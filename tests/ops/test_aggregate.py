"""The aggregation operator equals a loop over the edges, on both backends."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.oracles import assert_near, assert_same_function
from torch_geometric_product import use_backend
from torch_geometric_product.ops.aggregate import Aggregation, aggregate, plan_edges

SIZE, EDGE_COUNT = 7, 16
# Each aggregation, and the channels of its signal.
CASES = {
    "gat": (Aggregation("additive", 11, heads=3, key_channels=1), 39),
    "gatv2": (Aggregation("additive", 5, "sum", 6, 5, negative_slope=0.3), 60),
    "dot": (Aggregation("dot", 16, heads=2, key_channels=16), 96),
    "scalar_dot": (Aggregation("dot", 1, key_channels=1), 3),
    "relu": (Aggregation("relu", 16), 16),
    "relu_min": (Aggregation("relu", 3, "min"), 3),
    "copy_max": (Aggregation("copy", 64, "max"), 64),
    "multiply_max": (Aggregation("multiply", 9, "max"), 9),
}


def sample_operands(name, outer_size=3, inner_size=5):
    """Duplicate edges and self loops are likely, and the last node is isolated."""
    aggregation, channels = CASES[name]
    shapes = {"x": (outer_size, SIZE, inner_size, channels)}
    if aggregation.message != "copy":
        edge_size = aggregation.heads * aggregation.get_edge_channels()
        shapes["edge_attr"] = EDGE_COUNT, edge_size
    if aggregation.key_channels:
        shapes["scale"] = aggregation.heads, aggregation.key_channels
    tensors = {
        key: torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for key, shape in shapes.items()
    }
    return aggregation, torch.randint(SIZE - 1, (2, EDGE_COUNT)), tensors


def run(aggregation, edge_index, tensors):
    return aggregate(aggregation, plan_edges(edge_index, SIZE), dim=1, **tensors)


def aggregate_by_loop(aggregation, edge_index, x, edge_attr=None, scale=None):
    heads = aggregation.heads
    key_size = heads * aggregation.key_channels
    value = x[..., -heads * aggregation.value_channels :]
    rows = []
    for node in range(SIZE):
        is_incoming = edge_index[1] == node
        source = edge_index[0, is_incoming]
        edge = 0 if edge_attr is None else edge_attr[is_incoming, None]
        messages = {
            "copy": lambda z, e: z,
            "additive": lambda z, e: z,
            "relu": lambda z, e: (z + e).relu(),
            "dot": lambda z, e: z + e,
            "multiply": lambda z, e: z * e,
        }[aggregation.message](value[:, source], edge)
        if key_size:
            query = x[:, [node], :, :key_size]
            key = x[:, source, :, key_size : 2 * key_size] + edge
            term = functional.leaky_relu(query + key, aggregation.negative_slope)
            if aggregation.message == "dot":
                term = query * key
            weight = (term.unflatten(3, scale.shape) * scale).sum(4).softmax(1)
            messages = messages * weight.repeat_interleave(value.size(3) // heads, 3)
        reduce = aggregation.reduce if len(source) else "sum"
        reductions = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}
        rows.append(reductions[reduce](messages, 1))
    return torch.stack(rows, 1)


@pytest.mark.parametrize("fibers", [(1, 1), (3, 5)])
@pytest.mark.parametrize("name", CASES)
def test_equals_a_loop_over_the_nodes(name, fibers, backend):
    aggregation, edge_index, tensors = sample_operands(name, *fibers)
    assert_same_function(
        run(aggregation, edge_index, tensors),
        aggregate_by_loop(aggregation, edge_index, **tensors),
        tensors.values(),
    )


@pytest.mark.parametrize("name", ["gat", "gatv2", "relu"])
def test_threads_share_the_work_and_are_deterministic(name):
    aggregation, edge_index, tensors = sample_operands(name, 41, 37)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        first, second = (run(aggregation, edge_index, tensors) for _ in range(2))
        assert_same_function(first, second, tensors.values(), rtol=0, atol=0)
        expected = aggregate_by_loop(aggregation, edge_index, **tensors)
        assert_same_function(first, expected, tensors.values())
    finally:
        torch.set_num_threads(thread_count)


@pytest.mark.parametrize("magnitude", [1, 30])
def test_softmax_has_float32_precision_and_does_not_overflow(magnitude):
    aggregation, edge_index, tensors = sample_operands("gatv2")
    tensors["scale"] = magnitude * tensors["scale"]
    rounded = {key: tensor.float() for key, tensor in tensors.items()}
    exact = aggregate_by_loop(aggregation, edge_index, **tensors)
    assert_near(run(aggregation, edge_index, rounded), exact, 2 * magnitude)


@pytest.mark.parametrize("name", CASES)
def test_a_nan_reaches_only_its_neighbors(name):
    aggregation, edge_index, tensors = sample_operands(name)
    tensors["x"].data[1, edge_index[0, 0], 2] = torch.nan
    expected = aggregate_by_loop(aggregation, edge_index, **tensors)
    assert_close(run(aggregation, edge_index, tensors), expected, equal_nan=True)


@pytest.mark.parametrize("name", ["copy_max", "relu_min"])
def test_ties_share_the_gradient_as_in_scatter_reduce(name):
    aggregation, edge_index, tensors = sample_operands(name)
    for tensor in tensors.values():
        tensor.data.round_()
    with use_backend("torch"):
        expected = run(aggregation, edge_index, tensors)
    actual = run(aggregation, edge_index, tensors)
    assert_same_function(actual, expected, tensors.values())


@pytest.mark.parametrize("name", ["x", "edge_attr", "scale"])
def test_a_wrong_size_raises_before_the_kernel_runs(name):
    aggregation, edge_index, tensors = sample_operands("dot")
    tensors[name] = tensors[name][..., 1:].contiguous()
    with pytest.raises(ValueError, match=f"needs {name} of shape"):
        run(aggregation, edge_index, tensors)
