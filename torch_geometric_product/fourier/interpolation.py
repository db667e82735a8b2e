"""The differentiable solution of ``(diag(weight) + W diag(precision) Wᵀ) x = rhs``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_geometric_product.fourier.solver import solve_conjugate_gradients


class SystemConfig(NamedTuple):
    """The products with Wᵀ and W on ``[batch, *shape, C]``, and the solver's limits."""

    analyze: Callable[[Tensor], Tensor]
    synthesize: Callable[[Tensor], Tensor]
    rtol: float
    max_iterations: int


class SolveSystem(torch.autograd.Function):
    """Takes three tensors of one shape. Each derivative is a solve of the same kind."""

    @staticmethod
    def forward(
        rhs: Tensor, weight: Tensor, precision: Tensor, config: SystemConfig
    ) -> Tensor:
        # One term is diagonal on the nodes, and the other on the coefficients. The
        # system is solved where the larger term is, which then preconditions it.
        dims = tuple(range(1, rhs.dim() - 1))
        mean_weight = weight.mean(dims, keepdim=True)
        mean_precision = precision.mean(dims, keepdim=True)
        analyze, synthesize = config[:2]

        def solve(
            multiply: Callable[[Tensor], Tensor], rhs: Tensor, diagonal: Tensor
        ) -> Tensor:
            return solve_conjugate_gradients(
                multiply=multiply,
                rhs=rhs,
                preconditioner=diagonal.reciprocal().nan_to_num(posinf=0),
                dims=dims,
                # The ratio of the error to the residual grows with the condition
                # number, as the number of iterations does.
                tolerance=lambda iteration: config.rtol / iteration,
                max_iterations=config.max_iterations,
            )

        def multiply_signal(x: Tensor) -> Tensor:
            return synthesize(precision * analyze(x)).addcmul_(weight, x)

        def multiply_coefficients(c: Tensor) -> Tensor:
            return analyze(weight * synthesize(c)).addcmul_(precision, c)

        if (2 * mean_precision < mean_weight).all():
            return solve(multiply_signal, rhs, weight + mean_precision)
        diagonal = precision + mean_weight
        return synthesize(solve(multiply_coefficients, analyze(rhs), diagonal))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, weight, precision, ctx.config = inputs
        ctx.save_for_backward(output, weight, precision)
        ctx.save_for_forward(output, weight, precision)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, precision = ctx.saved_tensors
        adjoint = SolveSystem.apply(gradients[0], weight, precision, ctx.config)
        precision_gradient = -ctx.config.analyze(adjoint) * ctx.config.analyze(x)
        return adjoint, -adjoint * x, precision_gradient, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        x, weight, precision = ctx.saved_tensors
        rhs_tangent, weight_tangent, precision_tangent, _ = tangents
        penalty = ctx.config.synthesize(precision_tangent * ctx.config.analyze(x))
        rhs = rhs_tangent - weight_tangent * x - penalty
        return SolveSystem.apply(rhs, weight, precision, ctx.config)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Tensor, int]:
        *tensors, config = inputs
        merged = []
        for tensor, dim in zip(tensors, in_dims, strict=False):
            if dim is None:
                tensor = tensor.expand(info.batch_size, *tensor.shape)
            merged.append(tensor.movedim(dim or 0, 0).flatten(0, 1))
        solution = SolveSystem.apply(*merged, config)
        return solution.unflatten(0, (info.batch_size, -1)), 0
