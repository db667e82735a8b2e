"""Preconditioned conjugate gradients for a batch of independent systems."""

from collections.abc import Callable

import torch
from torch import Tensor


def solve_conjugate_gradients(
    multiply: Callable[[Tensor], Tensor],
    rhs: Tensor,
    preconditioner: Tensor,
    *,
    dims: tuple[int, ...],
    tolerance: Callable[[int], float],
    max_iterations: int,
) -> Tensor:
    """Solve ``multiply(x) = rhs``, for a positive semidefinite linear function.

    Args:
        multiply: The product with the matrix.
        rhs: The right-hand sides. A system that holds NaN has the solution NaN.
        preconditioner: The inverse of the matrix's approximate diagonal. Where it is
            0, the solution is 0 and the equation is ignored.
        dims: The dimensions of one system. Each of the others is a batch dimension.
        tolerance: Maps the number of iterations to the norm of the preconditioned
            residual at which a system stops, relative to its initial norm.
        max_iterations: The number of iterations after which ``RuntimeError`` is raised.
    """

    def compute_dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(dims, keepdim=True)

    scale = (rhs * preconditioner).abs().amax(dims, keepdim=True)
    residual = rhs / scale.masked_fill(scale == 0, 1)  # so that no square overflows
    solution = torch.zeros_like(residual)
    direction = residual * preconditioner
    energy = compute_dot(residual, direction)
    initial_norm = compute_dot(direction, direction)
    is_active = (scale > 0) & scale.isfinite()
    for iteration in range(1, max_iterations + 1):
        product = multiply(direction)
        step = torch.where(is_active, energy / compute_dot(direction, product), 0)
        solution.addcmul_(direction, step)
        residual.addcmul_(product, step, value=-1)
        update = residual * preconditioner
        relative_norm = (compute_dot(update, update) / initial_norm).sqrt()
        is_active &= ~(relative_norm <= tolerance(iteration))
        if not is_active.any():
            return solution * scale
        previous_energy = energy
        energy = compute_dot(residual, update)
        momentum = torch.where(is_active, energy / previous_energy, 0)
        direction = update.addcmul_(direction, momentum)
    raise RuntimeError(
        f"conjugate gradients did not converge in max_iterations={max_iterations:,}; "
        "each connected component needs an observed value; if it has one, raise "
        "max_iterations or rtol, or add a small constant to a precision that is nearly "
        "singular"
    )
