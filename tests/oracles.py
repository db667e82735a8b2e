"""Slow, dense statements of what the product layers compute, and inputs for them."""

import functools
import math

import torch
from torch.testing import assert_close

from torch_geometric_product import Factor, ProductGraph


def sample_factor(size, directed=True, signed=False, attr=0, learnable=False):
    """Unsorted weighted edges, a self loop, and from four nodes on an isolated one."""
    present = torch.rand(size, size) < 0.6
    weight = torch.rand(size, size, dtype=torch.float64) + 0.5
    if signed:
        weight = weight * torch.randn(size, size).sign()
    if not directed:
        present, weight = present & present.t(), weight + weight.t() + 0.1
    present[0, 0] = True
    if size > 3:
        present[-1] = present[:, -1] = False
    index = present.nonzero()[torch.randperm(int(present.sum()))].t()
    weight = weight[index[0], index[1]]
    features = torch.randn(len(weight), attr, dtype=torch.float64) if attr else None
    return Factor(
        index, torch.nn.Parameter(weight) if learnable else weight, size, features
    )


def sample_graph(*shape, **options):
    return ProductGraph(*(sample_factor(size, **options) for size in shape))


def build_adjacency(graph, self_loops=False):
    """Return ``A[source, target]`` of a Factor or a Data."""
    if getattr(graph, "is_dense", False):  # its zeros have gradients too
        matrix = graph.weight.double()
        if matrix.dim() == 3:  # a batch of one matrix broadcasts
            matrix = matrix.squeeze(0)
        matrix = matrix.t() if graph._arguments["is_transposed"] else matrix
    else:
        source, target = graph.edge_index
        weight = (
            torch.ones(len(source)) if graph.edge_weight is None else graph.edge_weight
        )
        zeros = torch.zeros(graph.num_nodes, graph.num_nodes, dtype=torch.float64)
        matrix = zeros.index_put((source, target), weight.double(), accumulate=True)
    return matrix if self_loops else matrix - matrix.diag().diag()


def build_kronecker_product(matrices):
    return functools.reduce(torch.kron, [m.contiguous() for m in matrices])


def expand_along_axis(matrix, axis, shape):
    """``I ⊗ … ⊗ matrix ⊗ … ⊗ I``."""
    eyes = [torch.eye(size, dtype=torch.float64) for size in shape]
    return build_kronecker_product([*eyes[:axis], matrix, *eyes[axis + 1 :]])


def build_kronecker_sum(graph, self_loops=False):
    return sum(
        expand_along_axis(build_adjacency(f, self_loops), i, graph.shape)
        for i, f in enumerate(graph.factors)
    )


def build_shift(matrix, normalization):
    if normalization == "adjacency":
        return matrix.t()
    a = matrix.t() - matrix.diag().diag()
    d_in, d_out = a.abs().sum(1), a.abs().sum(0)
    if normalization is None:
        return d_in.diag() - a
    a = a * (d_in[:, None] > 0)  # degree zero gives zero, in the gradient too
    if normalization == "sym":
        a = a * (d_out > 0)
    d_in, d_out = d_in + (d_in == 0), d_out + (d_out == 0)
    if normalization == "rw":
        return -a / d_in[:, None]
    return -a / d_in[:, None].sqrt() / d_out.sqrt()


def evaluate_polynomial(matrix, power, basis, normalization, dilation):
    s, k = build_shift(matrix.t() if power < 0 else matrix, normalization), abs(power)
    s = torch.linalg.matrix_power(s, dilation)
    if basis == "monomial":
        return torch.linalg.matrix_power(s, k)
    # The closed form of Tₖ, which shares nothing with the recurrence under test.
    eye = torch.eye(len(s), dtype=s.dtype)
    return sum(
        math.comb(k, 2 * j)
        * torch.linalg.matrix_power(s @ s - eye, j)
        @ torch.linalg.matrix_power(s, k - 2 * j)
        for j in range(k // 2 + 1)
    )


def compute_anisotropic(conv, x, graph):
    """The formula of AnisotropicConv on dense Kronecker products, for a flat x."""
    matrices = (
        [build_kronecker_sum(graph, self_loops=True)]
        if conv.isotropic
        else [build_adjacency(factor, self_loops=True) for factor in graph.factors]
    )
    names = conv.normalization
    names = names if isinstance(names, tuple) else [names] * len(matrices)
    y = 0 if conv.bias is None else conv.bias
    for power, theta in zip(conv.powers, conv.weight, strict=True):
        parts = zip(matrices, power, conv.basis, names, conv.dilation, strict=True)
        term = build_kronecker_product([evaluate_polynomial(*part) for part in parts])
        y = y + term.to(x) @ x @ theta
    return y


def call_on_edges(conv, x, data):
    """The layer's second calling form."""
    return conv(x, data.edge_index, data.edge_weight, data.node_coord, data.edge_attr)


def randomize_parameters(module):
    """Give every parameter, biases too, a value that a mistake cannot hide behind."""
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module.double()


def assert_same_function(actual, expected, inputs, **tolerances):
    """The results agree, and so do their gradients for ``inputs``."""
    assert_close(actual, expected, **tolerances)
    seed = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(y, list(inputs), seed, True, materialize_grads=True)
        for y in (actual, expected)
    ]
    assert_close(*gradients, **tolerances)


def assert_near(actual, exact, roundings=2):
    """Allow a few roundings of the result, which sums in low precision would exceed."""
    error = (actual.cpu().double() - exact).norm()
    assert error <= roundings * torch.finfo(actual.dtype).eps * exact.norm()
