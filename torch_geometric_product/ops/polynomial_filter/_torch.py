"""The channel projection from standard torch operators.

The terms are concatenated along the channels, so that one matrix product computes each
target, and one computes the gradient of all weights.
"""

import torch
from torch import Tensor

from torch_geometric_product.ops.polynomial_filter.schedule import BasisTerms

_MIN_COLUMNS = 16  # a narrower product is slower than a wide one and a copy
_GRAM_ROWS = 1024  # of one partial sum


def pack_terms(terms: BasisTerms) -> BasisTerms:
    """Return a single term that has the channels of all."""
    if len(terms.rest) == 0:
        return terms
    packed = torch.cat([terms.first, *terms.rest.unbind()], dim=-1)
    return BasisTerms(packed, packed.new_empty(0))


def project_channels(
    packed: BasisTerms, weight: Tensor, bias: Tensor | None, out: BasisTerms
) -> None:
    rows = packed.first.flatten(0, -2)
    first, *others = weight.transpose(0, 1).flatten(1, 2).unbind()
    result = out.first.flatten(0, -2)
    if bias is None:
        torch.mm(rows, first, out=result)
    else:
        torch.addmm(bias, rows, first, out=result)
    rest = out.rest.flatten(1, -2)
    if len(others) > 2 and weight.size(3) < _MIN_COLUMNS:
        products = rows @ torch.cat(others, dim=1)
        rest.copy_(products.unflatten(1, (len(others), -1)).transpose(0, 1))
    else:
        for matrix, target in zip(others, rest.unbind(), strict=True):
            torch.mm(rows, matrix, out=target)


def gram(left: BasisTerms, right: BasisTerms) -> Tensor:
    u = left.first.flatten(0, -2)
    v = right.first.flatten(0, -2)
    if not u.is_cpu:
        return u.t() @ v
    # BLAS divides a product's output among threads, and this output is small. Partial
    # sums over blocks of rows are parallel, and have smaller rounding errors.
    block_rows = max(_GRAM_ROWS, 8 * max(u.size(1), v.size(1)))
    split = len(u) - len(u) % block_rows
    result = u[split:].t() @ v[split:]
    if split:
        u, v = (z[:split].unflatten(0, (-1, block_rows)) for z in (u, v))
        result += torch.bmm(u.mT, v).sum(0)
    return result
