"""The layers and factors for sensors × time beside plain PyTorch, forward and backward,
and a training step of ProductForecaster on growing networks.

Targets: no layer is slower than the fastest plain version, and a step's time and memory
grow about linearly with the number of sensors.
"""

import argparse

import torch
import torch.nn.functional as F
from torch_geometric.nn.pool.pool import pool_edge
from torch_geometric.utils import scatter

from benchmarks.sizes import print_size_table
from benchmarks.timing import measure_median_times, measure_peak_memory, print_table
from benchmarks.workloads import build_knn_factor, build_step
from torch_geometric_product import AdaptiveFactor, Factor, ProductGraph
from torch_geometric_product.models import ProductForecaster
from torch_geometric_product.nn import (
    AnisotropicConv,
    AxisModule,
    ProductConv,
    ProductPool,
)

BATCH = 16
STEPS = 12
CHANNELS = 32
SENSOR_COUNTS = (8, 170, 1700)
MODEL_SENSOR_COUNTS = (8, 860, 8600)


def build_graph(nodes, steps=STEPS):
    return ProductGraph(Factor.path(steps, directed=True), nodes)


def project_terms(conv, terms):
    weight = conv.weight.flatten(0, 1).t()
    return F.linear(torch.cat(terms, -1), weight, conv.bias)


def build_time_filter(road, steps, dilation):
    """A causal filter of three taps, beside ``conv2d`` and shifted copies."""
    graph = build_graph(road, steps)
    options = {"dilation": [dilation, 1], "normalization": "adjacency"}
    conv = AnisotropicConv(CHANNELS, CHANNELS, [2, 0], **options)

    def convolve(x):
        padded = F.pad(x, (0, 0, 0, 0, 2 * dilation, 0)).permute(0, 3, 1, 2)
        kernel = conv.weight.flip(0).permute(2, 1, 0).unsqueeze(-1)
        y = F.conv2d(padded, kernel, conv.bias, dilation=(dilation, 1))
        return y.permute(0, 2, 3, 1)

    def shift(x):
        lags = dilation, 2 * dilation
        return project_terms(conv, [x, *(F.pad(x, (0, 0, 0, 0, k, -k)) for k in lags)])

    return [conv], lambda x: conv(x, graph), convolve, shift


def build_node_filter(factor, read_matrices):
    """Two hops by ``read_matrices()`` in turn, beside ``matmul`` and ``einsum``."""
    graph = build_graph(factor)
    conv = AnisotropicConv(CHANNELS, CHANNELS, [0, 2], normalization="adjacency")

    def build_plain(multiply):
        def run(x):
            terms = [x]
            matrices = read_matrices()
            for _ in range(2):
                for matrix in matrices:
                    x = multiply(matrix, x)
                terms.append(x)
            return project_terms(conv, terms)

        return run

    def contract(matrix, x):
        return torch.einsum(f"{'bij'[-matrix.dim() :]},btjc->btic", matrix, x)

    plain = map(build_plain, (lambda m, x: m.unsqueeze(-3) @ x, contract))
    return [conv, graph], lambda x: conv(x, graph), *plain


def build_dense_filter(size, *batch_shape):
    matrix = torch.rand(*batch_shape, size, size) / size
    return build_node_filter(Factor(matrix), lambda: [matrix.mT])


def build_adaptive_filter(size, low_rank):
    factor = AdaptiveFactor(size, low_rank=low_rank)

    def read_matrices():
        if low_rank:
            return [factor.key.softmax(0).t(), factor.query.softmax(1)]
        return [(factor.query @ factor.key.t()).softmax(1)]

    return build_node_filter(factor, read_matrices)


def build_axis_module(road, module, run_module, channels_first=False):
    graph = build_graph(road)
    conv = ProductConv([AxisModule(module, channels_first), None])
    order = inverse = (0, 2, 1, 3)
    if channels_first:
        order = (0, 2, 3, 1)
        inverse = (0, 3, 1, 2)

    def run_plain(x):
        y = run_module(module, x.permute(order).flatten(0, 1))
        return y.unflatten(0, (BATCH, -1)).permute(inverse).contiguous()

    return [module], lambda x: conv(x, graph), run_plain


def build_pool(road, reduce, unpool=False):
    cluster = torch.randperm(road.num_nodes) // 4
    pool = ProductPool(build_graph(road), [2, cluster], reduce)

    def run_ours(x):
        if unpool:
            return pool.unpool(pool(x), causal=False)
        return pool(x)

    def run_plain(x):
        pairs = x.unflatten(1, (-1, 2))
        y = pairs.amax(2) if reduce == "max" else pairs.mean(2)
        y = scatter(y, cluster, 2, reduce=reduce)
        if unpool:
            return y[:, :, cluster].repeat_interleave(2, 1)
        return y

    return [], run_ours, run_plain


def generate_layers(size):
    """Yield a name, the modules, our forward function and the plain ones."""
    road = build_knn_factor(size, 4)
    yield "`Factor.path(None)`", *build_time_filter(road, None, 1)
    yield "`dilation=4`", *build_time_filter(road, STEPS, 4)
    yield 'A dense `"adjacency"`', *build_dense_filter(size)
    yield "A matrix for each sample", *build_dense_filter(size, BATCH)
    yield "`AdaptiveFactor`", *build_adaptive_filter(size, low_rank=False)
    yield (
        "`AdaptiveFactor(low_rank=True)`",
        *build_adaptive_filter(size, low_rank=True),
    )
    gru = torch.nn.GRU(CHANNELS, CHANNELS, batch_first=True)
    yield "`AxisModule` of a `GRU`", *build_axis_module(road, gru, lambda m, x: m(x)[0])
    conv = torch.nn.Conv1d(CHANNELS, CHANNELS, 3, padding=1)
    yield (
        "`AxisModule` of a `Conv1d`",
        *build_axis_module(road, conv, lambda m, x: m(x), True),
    )
    attention = torch.nn.MultiheadAttention(CHANNELS, 2, batch_first=True)
    yield (
        "`AxisModule` of attention",
        *build_axis_module(road, attention, run_attention),
    )
    yield "`ProductPool`, mean", *build_pool(road, "mean")
    yield "`ProductPool`, max", *build_pool(road, "max")
    yield "Mean, then `unpool`", *build_pool(road, "mean", unpool=True)


def run_attention(module, x):
    return module(x, x, x, need_weights=False)[0]


def generate_layer_steps(size):
    x = torch.randn(BATCH, STEPS, size, CHANNELS)
    for name, modules, ours, *plain in generate_layers(size):
        y = ours(x)
        grad = torch.randn_like(y)
        model = torch.nn.ModuleList(modules)
        for forward in plain:
            torch.testing.assert_close(forward(x), y, rtol=1e-3, atol=1e-4)
        yield name, *(build_step(f, x, model, grad) for f in (ours, *plain))


def generate_constructors(size):
    road = build_knn_factor(size, 4)
    cluster = torch.randperm(size) // 4
    graph = build_graph(road)
    matrices = torch.rand(BATCH, size, size)
    index = road.edge_index
    weight = road.edge_weight
    yield "`Factor.path(None)`", lambda: Factor.path(None)
    yield (
        "`Factor` of a matrix for each sample",
        lambda: Factor(matrices),
        matrices.clone,
    )
    yield (
        "`AdaptiveFactor`",
        lambda: AdaptiveFactor(size),
        lambda: [torch.nn.Embedding(size, 16) for _ in range(2)],
    )
    gru = torch.nn.GRU(CHANNELS, CHANNELS, batch_first=True)
    yield "`AxisModule`", lambda: AxisModule(gru)
    yield (
        "`ProductPool` of the sensors",
        lambda: ProductPool(graph, [None, cluster]),
        lambda: pool_edge(cluster, index, weight),
    )
    yield "`ProductForecaster`", lambda: build_forecaster(road)


def build_forecaster(road):
    size = road.num_nodes
    return ProductForecaster(size, STEPS, STEPS, graph=road, calendar=(288, 7))


def measure_training_step(sensor_count):
    model = build_forecaster(build_knn_factor(sensor_count, 4))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    x, target = torch.randn(2, BATCH, STEPS, sensor_count, 1)
    time = torch.randint(2016, (BATCH,))

    def run_step():
        optimizer.zero_grad()
        model.loss(model(x, time), target).backward()
        optimizer.step()

    seconds = measure_median_times({"step": run_step}, 1.5)["step"]
    return f"{sensor_count:,}", 1e3 * seconds, measure_peak_memory(run_step) / 1e6


def benchmark_model():
    rows = map(measure_training_step, MODEL_SENSOR_COUNTS)
    print_table(["Sensors", "ms", "Peak MB"], rows)


if __name__ == "__main__":
    parts = {
        "layers": lambda: print_size_table(
            "Sensors", SENSOR_COUNTS, generate_layer_steps, 0.3
        ),
        "constructors": lambda: print_size_table(
            "Sensors", SENSOR_COUNTS, generate_constructors
        ),
        "model": benchmark_model,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="*", choices=parts, help="by default, all")
    torch.manual_seed(0)
    for name in parser.parse_args().part or parts:
        parts[name]()
