"""Features that are drawn together compute what the dense product does.

Each seed draws a kind of graph, the form of each factor, a layer, its options and a
wrapper. Set ``COMBINATION_COUNT`` to run more seeds.
"""

import copy
import io
import itertools
import math
import os
import random
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data

from tests.oracles import (
    build_shift,
    evaluate_polynomial,
    expand_along_axis,
    randomize_parameters,
)
from torch_geometric_product import (
    AdaptiveFactor,
    Factor,
    ProductBatch,
    ProductGraph,
    WaveletBasis,
    factorize,
    use_backend,
)
from torch_geometric_product.nn import (
    AnisotropicConv,
    AxisModule,
    ProductConv,
    ProductPool,
    WaveletConv,
)

SEED_COUNT = int(os.environ.get("COMBINATION_COUNT", "150"))
BATCH_SIZE = 2
C = 3

# Factors

CONSTANT_FORMS = ("path", "unweighted", "weighted", "dense")
FIXED_EDGE_FORMS = (*CONSTANT_FORMS, "learnable")
FORMS = (*FIXED_EDGE_FORMS, "dense_learnable", "per_sample", "adaptive", "low_rank")


class Axis(NamedTuple):
    form: str
    size: int
    is_directed: bool
    factor: Factor
    get_matrix: Callable[[], Tensor]  # [source, target], or one for each sample

    @property
    def is_time(self):
        return self.is_directed and self.form in ("path", "any_length")


def sample_matrix(size, *, is_directed, has_loops):
    """Each sample's positive weights, of which about half are replaced by zero."""
    shape = (BATCH_SIZE, size, size)
    matrix = (torch.rand(shape, dtype=torch.float64) + 0.5) * (torch.rand(shape) < 0.6)
    matrix[:, 0, 1] = 1.25
    if not is_directed:
        matrix = matrix.triu() + matrix.triu(1).mT
    if not has_loops:
        matrix.diagonal(dim1=1, dim2=2).zero_()
    return matrix


def build_axis(form, size, *, is_directed, has_loops=False):
    def create_axis(factor, get_matrix):
        return Axis(form, size, is_directed, factor, get_matrix)

    if form in ("path", "any_length"):
        matrix = torch.ones(size - 1, dtype=torch.float64).diag(1)
        if not is_directed:
            matrix = matrix + matrix.t()
        factor = Factor.path(size if form == "path" else None, is_directed)
        return create_axis(factor, lambda: matrix)
    if form in ("adaptive", "low_rank"):
        factor = AdaptiveFactor(size, 2, low_rank=form == "low_rank").double()
        return Axis(form, size, True, factor, lambda: factor.weight)
    matrices = sample_matrix(size, is_directed=is_directed, has_loops=has_loops)
    matrix = matrices[0]
    if form == "per_sample":
        return create_axis(Factor(matrices), lambda: matrices)
    if form == "dense":
        return create_axis(Factor.from_adj_t(matrix.t()), lambda: matrix)
    if form == "dense_learnable":
        parameter = Parameter(matrix + 0.25)
        return create_axis(Factor(parameter), lambda: parameter)
    index = matrix.nonzero()[torch.randperm(int(matrix.count_nonzero()))].t()
    if form == "unweighted":
        return create_axis(Factor(index, num_nodes=size), matrix.sign)
    weight = matrix[*index]
    if form == "learnable":
        weight = Parameter(weight)
    return create_axis(
        Factor(index, weight, size),
        lambda: torch.zeros_like(matrix).index_put(tuple(index), weight),
    )


def draw_axes(rng, forms, has_loops=False):
    """Return two or three axes of unequal sizes, of which one is usually time."""
    sizes = rng.sample([3, 4, 5, 7], 2) + [2] * (rng.random() < 0.2)
    axes = [
        build_axis(
            rng.choice(forms), size, is_directed=rng.random() < 0.5, has_loops=has_loops
        )
        for size in sizes
    ]
    if rng.random() < 0.7:
        index = rng.randrange(2)
        axes[index] = build_axis("path", sizes[index], is_directed=True)
    return axes


# Graphs


class Problem(NamedTuple):
    """A graph as a layer receives it, and as the oracle does."""

    axes: list[Axis]
    graph: ProductGraph | ProductBatch | Data
    coord: Tensor  # of each node of a flat signal
    is_grid: bool = False  # whether the layer receives the grid form
    off_axis: Tensor | None = None  # [source, target]
    parts: tuple[Problem, ...] = ()  # the products of a ProductBatch

    @property
    def shape(self):
        return tuple(axis.size for axis in self.axes)

    @property
    def is_exact(self):
        return type(self.graph) is ProductGraph

    def get_matrices(self, sample):
        """Return each axis's ``[source, target]`` matrix between the nodes."""
        if self.parts:
            blocks = zip(*(p.get_matrices(sample) for p in self.parts), strict=True)
            return [torch.block_diag(*matrices) for matrices in blocks]
        cells = torch.arange(math.prod(self.shape)).view(self.shape)[*self.coord.t()]
        matrices = []
        for index, axis in enumerate(self.axes):
            matrix = axis.get_matrix().expand(BATCH_SIZE, -1, -1)[sample]
            matrices.append(
                expand_along_axis(matrix, index, self.shape)[cells][:, cells]
            )
        return matrices


def list_cells(axes, shuffle=False):
    cells = torch.ones([axis.size for axis in axes]).nonzero()
    if shuffle:
        return cells[torch.randperm(len(cells))]
    return cells


def build_product(axes, **options):
    return ProductGraph(*(axis.factor for axis in axes), **options)


def build_data(problem):
    matrix = sum(problem.get_matrices(0)).detach()
    if problem.off_axis is not None:
        matrix = matrix + problem.off_axis
    index = matrix.nonzero()[torch.randperm(int(matrix.count_nonzero()))].t()
    return Data(edge_index=index, edge_weight=matrix[*index], num_nodes=len(matrix))


def draw_grid(rng):
    axes = draw_axes(rng, FORMS, has_loops=True)
    return Problem(axes, build_product(axes), list_cells(axes), rng.random() < 0.6)


def draw_coord(rng):
    axes = draw_axes(rng, FORMS, has_loops=True)
    coord = list_cells(axes, shuffle=True)
    return Problem(axes, build_product(axes, coord=coord), coord, rng.random() < 0.2)


def draw_any_length(rng):
    axes = draw_axes(rng, FORMS, has_loops=True)
    index = rng.randrange(2)
    length = rng.choice([2, 6, 9])
    axes[index] = build_axis("any_length", length, is_directed=rng.random() < 0.7)
    return Problem(axes, build_product(axes), list_cells(axes), is_grid=True)


def draw_subgraph(rng):
    axes = draw_axes(rng, FIXED_EDGE_FORMS)
    coord = list_cells(axes, shuffle=rng.random() < 0.3)
    graph = build_product(axes, coord=coord)
    mask = torch.rand(graph.shape) < 0.8
    mask.view(-1)[:8] = True  # so that no axis has the size of the flat form
    mask.view(-1)[-2] = False
    coord = coord[mask[*coord.t()]]
    return Problem(axes, graph.subgraph(mask), coord, rng.random() < 0.5)


def draw_edge_index(rng):
    axes = draw_axes(rng, CONSTANT_FORMS)
    coord = list_cells(axes, shuffle=True)[rng.choice([0, 2]) :]
    problem = Problem(axes, None, coord)
    return problem._replace(graph=build_data(problem))


def draw_off_axis(rng):
    problem = draw_edge_index(rng)
    steps = problem.coord.unsqueeze(0) - problem.coord.unsqueeze(1)
    is_diagonal = (steps[..., :2] == 1).all(-1)  # it runs forward in time
    weight = torch.rand(is_diagonal.shape, dtype=torch.float64) + 0.5
    problem = problem._replace(off_axis=weight * is_diagonal)
    return problem._replace(graph=build_data(problem))


def draw_factorized(rng):
    """``factorize`` sorts the factors by size, and must number time along its edges."""
    axes = [
        build_axis("path", 3, is_directed=rng.random() < 0.5),
        build_axis("path", rng.choice([4, 7]), is_directed=True),
    ]
    problem = Problem(axes, None, list_cells(axes, shuffle=True))
    return problem._replace(graph=factorize(build_data(problem)))


def draw_product_batch(rng):
    """Any product, followed by a grid of another shape."""

    def convert_to_data(axis):
        matrix = axis.get_matrix()
        index = matrix.nonzero().t()
        return Data(edge_index=index, edge_weight=matrix[*index], num_nodes=axis.size)

    first = draw_axes(rng, CONSTANT_FORMS, has_loops=True)
    second = [
        build_axis("path", rng.choice([2, 4]), is_directed=axis.is_directed)
        for axis in first
    ]
    factors = [
        Batch.from_data_list([*map(convert_to_data, pair)])
        for pair in zip(first, second, strict=True)
    ]
    parts = tuple(Problem(axes, None, list_cells(axes)) for axes in (first, second))
    coord = torch.cat([part.coord for part in parts])
    return Problem(first, ProductBatch(*factors), coord, parts=parts)


KINDS = [
    draw_grid,
    draw_coord,
    draw_any_length,
    draw_subgraph,
    draw_edge_index,
    draw_off_axis,
    draw_factorized,
    draw_product_batch,
]

# Layers


class Layer(NamedTuple):
    module: torch.nn.Module
    compute_expected: Callable[[Tensor, int], Tensor]  # of a flat x, and its sample
    is_causal: bool = True


def compute_filter(conv, x, matrices):
    """The formula of AnisotropicConv, in which the first factor acts first."""
    if conv.isotropic:
        matrices = [sum(matrices)]
    y = conv.bias
    for powers, weight in zip(conv.powers, conv.weight, strict=True):
        z = x
        options = (matrices, powers, conv.basis, conv.normalization, conv.dilation)
        for arguments in zip(*options, strict=True):
            z = evaluate_polynomial(*arguments) @ z
        y = y + z @ weight
    return y


def draw_anisotropic_conv(rng, problem):
    def draw_each(*choices):
        return [rng.choice(choices) for _ in range(count)]

    def compute_expected(x, sample):
        y = compute_filter(conv, x, problem.get_matrices(sample))
        if problem.off_axis is None:
            return y
        name = normalization[0] if len(set(normalization)) == 1 else "sym"
        return y + build_shift(problem.off_axis, name) @ x @ conv.off_axis_weight

    is_isotropic = rng.random() < 0.2
    count = 1 if is_isotropic else len(problem.axes)
    normalization = draw_each("sym", "sym", "rw", None, "adjacency")
    degree = draw_each(0, 1, 1, 2, 2, 3)
    bidirectional = draw_each(False, False, False, True)
    conv = AnisotropicConv(
        C,
        rng.choice([1, C, 8]),
        degree,
        len(problem.axes),
        terms=rng.choice(["full", "total"]),
        basis=["monomial" if k > 2 else rng.choice([None, "monomial"]) for k in degree],
        normalization=normalization,
        dilation=draw_each(1, 1, 2, 3),
        bidirectional=bidirectional,
        isotropic=is_isotropic,
        off_axis=problem.off_axis is not None or rng.random() < 0.1,
    )
    return Layer(randomize_parameters(conv), compute_expected, not any(bidirectional))


LINEAR_CONVS = [
    lambda: pyg.GCNConv(C, C),
    lambda: pyg.SAGEConv(C, C),
    lambda: pyg.GraphConv(C, C, aggr="mean"),
    lambda: pyg.GINConv(torch.nn.Linear(C, C), train_eps=True),
    lambda: pyg.ChebConv(C, C, 3, normalization="rw"),
]
NONLINEAR_CONVS = [
    lambda: pyg.GATConv(C, 1, heads=C),
    lambda: pyg.GATv2Conv(C, C),
    lambda: pyg.TransformerConv(C, C),
    lambda: pyg.SAGEConv(C, C, aggr="max"),
    lambda: pyg.LEConv(C, C),
]
WEIGHTED_CONVS = (pyg.GCNConv, pyg.GraphConv, pyg.ChebConv, pyg.LEConv)


def draw_conv(rng, axis, problem):
    if axis.is_time and problem.is_exact and rng.random() < 0.3:
        return AxisModule(torch.nn.GRU(C, C, batch_first=True))
    if axis.form == "per_sample":
        return rng.choice(LINEAR_CONVS)()
    return rng.choice(LINEAR_CONVS + NONLINEAR_CONVS)()


def run_conv(conv, x, matrix):
    index = matrix.nonzero().t()
    if isinstance(conv, WEIGHTED_CONVS):
        return conv(x, index, matrix[*index])
    return conv(x, index)


def run_along_time(gru, x, problem, axis):
    grid = x.new_zeros(*problem.shape, C).index_put(tuple(problem.coord.t()), x)
    sequences = grid.movedim(axis, -2)
    y = gru(sequences.flatten(0, -3))[0].view_as(sequences)
    return y.movedim(-2, axis)[*problem.coord.t()]


def draw_product_conv(rng, problem):
    def compute_expected(x, sample):
        def run_sequence(axes):
            z = x
            for step, axis in enumerate(axes):
                if step > 0:
                    z = z.tanh()
                if isinstance(convs[axis], AxisModule):
                    z = run_along_time(convs[axis].module, z, problem, axis)
                else:
                    z = run_conv(convs[axis], z, matrices[axis])
            return z

        matrices = [*problem.get_matrices(sample), problem.off_axis]
        if order == "sum":
            return sum(run_sequence([axis]) for axis in range(len(convs)))
        if order == "composition":
            return run_sequence(range(len(convs)))
        sequences = list(itertools.permutations(range(count)))
        sequences += [[axis] for axis in range(count, len(convs))]
        return torch.cat([run_sequence(axes) for axes in sequences], -1)

    count = len(problem.axes)
    order = rng.choice(["sum", "composition", "tree"])
    convs = [draw_conv(rng, axis, problem) for axis in problem.axes]
    options = {}
    if problem.off_axis is not None:
        convs.append(rng.choice(LINEAR_CONVS + NONLINEAR_CONVS)())
        options["off_axis_conv"] = convs[-1]
    conv = ProductConv(convs[:count], order, act="tanh", **options)
    return Layer(randomize_parameters(conv), compute_expected)


class PooledConv(torch.nn.Module):
    def __init__(self, pool, conv):
        super().__init__()
        self.pool = pool
        self.conv = conv

    def forward(self, x, _):
        return self.pool.unpool(self.conv(self.pool(x), self.pool.graph), x)


def draw_pooled_conv(rng, problem):
    """Pool time by a stride, filter the coarse product, and unpool causally."""

    def compute_expected(x, sample):
        window = problem.coord.clone()
        window[:, index] //= stride
        is_member = (window == coarse.coord.unsqueeze(1)).all(-1).double()
        pooled = is_member @ x / is_member.sum(1, keepdim=True)
        y = compute_filter(conv, pooled, coarse.get_matrices(sample))
        step = problem.coord[:, index]
        window[:, index] = (step + 1) // stride - 1
        window[step == length - 1, index] = coarse.shape[index] - 1
        return (window.unsqueeze(1) == coarse.coord).all(-1).double() @ y

    index = next((i for i, axis in enumerate(problem.axes) if axis.is_time), None)
    if index is None or not problem.is_exact:
        return None
    stride = rng.choice([2, 3])
    length = problem.shape[index]
    axes = list(problem.axes)
    axes[index] = build_axis("path", math.ceil(length / stride), is_directed=True)
    coarse = Problem(axes, None, list_cells(axes))
    conv = randomize_parameters(AnisotropicConv(C, 2, 1, len(axes)))
    pool = ProductPool(problem.graph, {index: stride})
    return Layer(PooledConv(pool, conv), compute_expected)


class BasisConv(torch.nn.Module):
    def __init__(self, conv, basis):
        super().__init__()
        self.conv = conv
        self.basis = basis

    def forward(self, x, _):
        return self.conv(x, self.basis)


def draw_wavelet_conv(rng, problem):
    def compute_expected(x, _):
        wavelets = basis.wavelets(range(basis.num_nodes))
        coefficients = wavelets.t() @ x @ conv.weight
        return wavelets @ (conv.response(basis) * coefficients) + conv.bias

    is_constant = all(axis.form in CONSTANT_FORMS for axis in problem.axes)
    if not problem.is_exact or not is_constant:
        return None
    basis = WaveletBasis.from_product(problem.graph, dtype=torch.float64)
    conv = WaveletConv(C, 2, num_factors=rng.choice([1, len(problem.axes)]))
    module = BasisConv(randomize_parameters(conv), basis)
    return Layer(module, compute_expected, is_causal=False)


LAYERS = [draw_anisotropic_conv, draw_product_conv] * 2
LAYERS += [draw_pooled_conv, draw_wavelet_conv]


class Network(torch.nn.Module):
    """Takes and returns a flat signal, whichever form the layer receives."""

    def __init__(self, layer, problem):
        super().__init__()
        self.layer = layer
        self.product = problem.graph
        self.coord = problem.coord
        self.grid_shape = problem.shape if problem.is_grid else None

    def forward(self, x):
        if isinstance(self.product, Data):
            edges = (self.product.edge_index, self.product.edge_weight)
            return self.layer(x, *edges, node_coord=self.coord)
        if self.grid_shape is None:
            return self.layer(x, self.product)
        cells = (slice(None), *self.coord.unbind(1))
        grid = x.new_full((x.size(0), *self.grid_shape, C), math.nan)
        grid[cells] = x
        return self.layer(grid, self.product)[cells]


# Wrappers. Each returns a function of x, and the parameters that get its gradients.


def keep_network(network, _):
    return network, list(network.parameters())


def pickle_network(network, x):
    network(x)  # fills the caches
    file = io.BytesIO()
    torch.save(network, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    return loaded, list(loaded.parameters())


def call_functionally(network, x):
    def call(x):
        y = torch.func.functional_call(other, dict(network.named_parameters()), x)
        assert list(map(id, other.parameters())) == parameter_ids
        return y

    other = copy.deepcopy(network)
    for parameter in other.parameters():
        parameter.data.mul_(torch.rand_like(parameter) + 0.5)
    other(x)  # fills the caches
    parameter_ids = list(map(id, other.parameters()))
    return call, list(network.parameters())


def compile_network(network, _):
    torch.compiler.reset()
    return torch.compile(network, backend="aot_eager"), list(network.parameters())


def export_network(network, x):
    if not isinstance(network.product, ProductGraph):  # only a shared graph exports
        return keep_network(network, x)
    module = torch.export.export(network, (torch.randn_like(x),)).module()
    return module, [
        module.get_parameter(name) for name, _ in network.named_parameters()
    ]


WRAPPER_WEIGHTS = {
    keep_network: 12,
    pickle_network: 7,
    call_functionally: 9,
    compile_network: 1,
    export_network: 1,
}


def compute_gradients(y, inputs, grad_output):
    return torch.autograd.grad(y, inputs, grad_output, materialize_grads=True)


def assert_no_leak(y, x, problem, is_causal):
    """The early steps of sample 0 depend on no later step and on no other sample."""
    is_early = torch.ones(x.size(1), dtype=torch.bool)
    for index, axis in enumerate(problem.axes):
        if is_causal and axis.is_time:
            is_early &= problem.coord[:, index] < axis.size // 2
    if problem.parts:
        is_early[len(problem.parts[0].coord) :] = False
    grad_output = torch.zeros_like(y)
    grad_output[0, is_early] = 1 + torch.rand_like(y[0, is_early])
    (gradient,) = compute_gradients(y, [x], grad_output)
    assert not gradient[1:].any(), "samples mix"
    assert not gradient[0, ~is_early].any(), "an output reads a later step or product"


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_combination_equals_the_dense_oracle(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    draw_problem = rng.choice(KINDS)
    problem = draw_problem(rng)
    layer = None
    while layer is None:
        layer = rng.choice(LAYERS)(rng, problem)
    (wrap,) = rng.choices(list(WRAPPER_WEIGHTS), WRAPPER_WEIGHTS.values())
    backend = rng.choice(["numba", "torch"])
    print(draw_problem.__name__, wrap.__name__, backend, f"{problem.is_grid=}")
    print([axis[:3] for axis in problem.axes], layer.module)

    network = Network(layer.module, problem)
    x = torch.randn(BATCH_SIZE, len(problem.coord), C, dtype=torch.float64)
    x.requires_grad_()
    expected = torch.stack([layer.compute_expected(x[i], i) for i in range(BATCH_SIZE)])
    grad_output = torch.randn_like(expected)
    with use_backend(backend):
        function, parameters = wrap(network, x.detach())
        y = function(x)
        assert_close(y, expected)
        assert_close(
            compute_gradients(y, [x, *parameters], grad_output),
            compute_gradients(expected, [x, *network.parameters()], grad_output),
        )
        assert_no_leak(function(x), x, problem, layer.is_causal)
