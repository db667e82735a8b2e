"""ProductConv beside the same convs on the built product, eager and compiled.

Targets: 5x eager PyG for GCN, SAGE, GIN, GraphConv and Cheb, or within 1.5x of the
convs' dense layers where those set the limit.
"""

import copy

import torch
from torch_geometric import nn as pyg
from torch_geometric.data import Batch
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops

from benchmarks.timing import measure_median_times, print_table
from benchmarks.workloads import build_step, parse_arguments
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.nn import ProductConv

CONVS = {
    "GCN": lambda c: pyg.GCNConv(c, c),
    "SAGE": lambda c: pyg.SAGEConv(c, c),
    "GIN": lambda c: pyg.GINConv(pyg.MLP([c, c, c])),
    "GraphConv": lambda c: pyg.GraphConv(c, c),
    "Cheb": lambda c: pyg.ChebConv(c, c, 3),
}
WEIGHTED = (pyg.GCNConv, pyg.GraphConv, pyg.ChebConv)
EDGE_DIM = 4


def apply_ordering(order, functions, x):
    """The orderings at depth 1."""
    if order == "sum":
        return sum((f(x) for f in functions[1:]), functions[0](x))

    def iterate_chains(z, rest):
        for f in rest[:1] if order == "composition" else rest:
            others = [g for g in rest if g is not f]
            yield from iterate_chains(f(z).relu(), others) if others else [f(z)]

    outputs = list(iterate_chains(x, functions))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


def select_edges(conv, data, axis):
    """Return the conv's arguments after x, for the edges along one axis."""
    source, target = data.node_coord[:, axis][data.edge_index]
    is_on_axis = source != target
    arguments = [data.edge_index[:, is_on_axis]]
    if isinstance(conv, WEIGHTED) and data.edge_weight is not None:
        arguments.append(data.edge_weight[is_on_axis])
    if isinstance(conv, pyg.GINEConv):
        arguments.append(data.edge_attr[is_on_axis])
    return arguments


def bind_edges(conv, data, axis):
    arguments = select_edges(conv, data, axis)
    return lambda x: conv(x, *arguments)


def preprocess_edges(conv, data, axis):
    """Normalize and add self loops beforehand, as PyG advises for torch.compile."""
    arguments = select_edges(conv, data, axis)
    conv = copy.copy(conv)  # which shares the parameters
    if isinstance(conv, pyg.GCNConv):
        conv.normalize = False
        arguments = gcn_norm(*arguments, num_nodes=data.num_nodes)
    elif getattr(conv, "add_self_loops", False):
        conv.add_self_loops = False
        arguments = add_self_loops(*arguments, num_nodes=data.num_nodes)[:1]
    return conv, arguments


def compile_convs(convs, data, order):
    """Compile the whole layer, for any number of nodes and edges."""
    calls = [preprocess_edges(conv, data, axis) for axis, conv in enumerate(convs)]
    for _, (edge_index, *edge_values) in calls:
        torch._dynamo.maybe_mark_dynamic(edge_index, 1)
        for values in edge_values:
            torch._dynamo.maybe_mark_dynamic(values, 0)

    @torch.compile(recompile_limit=64)
    def run_convs(x):
        functions = [lambda z, c=conv, a=edges: c(z, *a) for conv, edges in calls]
        return apply_ordering(order, functions, x)

    def run_compiled(x):
        torch._dynamo.maybe_mark_dynamic(x, 0)
        return run_convs(x)

    return run_compiled


def get_dense_layers(conv):
    """Return the conv without its message passing."""
    if isinstance(conv, pyg.GINConv):
        return conv.nn
    lins = [module for module in conv.modules() if isinstance(module, pyg.Linear)]
    return lambda x: apply_ordering("sum", lins, x)


def build_graph(workload, conv):
    """The built product has no self loops, so both sides get factors without them."""
    factors = []
    for factor in workload.graph.factors:
        edges = factor.edges()
        if isinstance(conv, pyg.GINEConv):
            attr = torch.randn(edges.edge_index.size(1), EDGE_DIM)
            edges = edges._replace(edge_attr=attr)
        factors.append(Factor(*edges))
    return ProductGraph(*factors)


def build_steps(workload, build, order, dtype=torch.float32, *, compiled=False):
    convs = [build(workload.channels) for _ in workload.graph.shape]
    graph = build_graph(workload, convs[0])
    x = workload.sample_signal().to(dtype)
    layer = ProductConv(convs, order).to(x)
    grad = workload.sample_signal(layer.out_channels).to(dtype)
    data = Batch.from_data_list([graph.to_data()] * workload.batch)
    data.apply(lambda weight: weight.to(dtype), "edge_weight")

    def build_flat_step(forward, module=layer):
        return build_step(forward, x.flatten(0, 1), module, grad.flatten(0, 1))

    eager = [bind_edges(conv, data, axis) for axis, conv in enumerate(convs)]
    dense = list(map(get_dense_layers, convs))
    lins = torch.nn.ModuleList(m for m in layer.modules() if isinstance(m, pyg.Linear))
    steps = {
        "ours": build_step(lambda z: layer(z, graph), x, layer, grad),
        "pyg": build_flat_step(lambda z: apply_ordering(order, eager, z)),
        "dense": build_flat_step(lambda z: apply_ordering(order, dense, z), lins),
    }
    if compiled:
        steps["compiled"] = build_flat_step(compile_convs(convs, data, order))
    return steps


def check_gradients(steps):
    """Compare the gradient of x with that of each PyG baseline."""
    actual = steps["ours"]()[0].flatten()
    for name in steps.keys() & {"pyg", "compiled"}:
        expected = steps[name]()[0].flatten()
        assert (actual - expected).norm() < 1e-2 * expected.norm(), name


def measure(workload, build, order):
    steps = build_steps(workload, build, order, compiled=True)
    check_gradients(steps)
    ours, eager, dense, compiled = measure_median_times(steps, 0.5).values()
    return 1e3 * ours, eager / ours, compiled / ours, ours / dense


if __name__ == "__main__":
    args = parse_arguments(
        __doc__,
        default=("traffic", "images", "tiny"),
        convs={"nargs": "+", "choices": CONVS, "default": list(CONVS)},
        order={"choices": ("sum", "composition", "tree"), "default": "sum"},
    )
    print_table(
        ["workload", "conv", "ours ms", "× PyG", "× compiled", "time ÷ dense layers"],
        (
            (name, conv, *measure(workload, CONVS[conv], args.order))
            for name, workload in args.workloads
            for conv in args.convs
        ),
    )
