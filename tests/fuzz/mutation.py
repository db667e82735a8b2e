"""Mutates valid arguments, and checks the errors that they cause."""

import contextlib
import copy
import math
import re
import traceback
from pathlib import Path

import torch
from hypothesis import strategies as st

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.half, torch.float, torch.double]
DTYPES += [torch.cfloat]
INVALID_INTEGERS = [-1, 0, 1, 2, 3, 7, 2**31, 2**62, -(2**62), 2**63 - 1, -(2**63)]
INVALID_FLOATS = [2.5, 1e-300, 1e300, math.nan, math.inf]

# Each large integer is above every limit, so that no accepted value allocates much.
INVALID_VALUES = st.sampled_from(
    [
        *(-1, 0, 1, 2, 3, 2**40, -(2**62), 2**70, 1.0, 2.5, math.nan, math.inf),
        *(None, True, "sum", "4", [], [1, 2], [-1, None], [[1], []], [2**40], {}),
    ]
)


class Mutator:
    """Draws the mutations of one example. Without any, the example must succeed."""

    def __init__(self, data):
        self.draw = data.draw
        self.is_valid = True

    def mutate(self, value, alternatives=None):
        """Return the valid ``value``, or in one of three examples an alternative."""
        if self.draw(st.integers(0, 2)) < 2:
            return value
        return self._replace(value, alternatives)

    def mutate_one(self, **arguments):
        """Return these valid keyword arguments, with at most one of them mutated."""
        name = self.draw(st.sampled_from([None, *arguments]))
        if name is None:
            return arguments
        return arguments | {name: self._replace(arguments[name], None)}

    def mutate_attributes(self, data, *names):
        """Return a copy of a valid ``Data``, with up to two attributes mutated."""
        data = copy.copy(data)
        for name in self.draw(
            st.lists(st.sampled_from(names), max_size=2, unique=True)
        ):
            if name == "num_nodes":
                alternatives = st.sampled_from([*INVALID_INTEGERS, 2.5])
            else:
                alternatives = draw_tensor(data[name]) | st.just("text")
            data[name] = self._replace(None, alternatives)
        return data

    @contextlib.contextmanager
    def allow_validation_error(self, *names):
        """After a mutation, suppress the package's errors that mention one of names."""
        try:
            yield
        except (TypeError, ValueError) as error:
            if self.is_valid or not is_validation_error(error, names):
                raise

    def _replace(self, value, alternatives):
        self.is_valid = False
        if alternatives is not None:
            return self.draw(alternatives)
        if not isinstance(value, torch.Tensor):
            return self.draw(INVALID_VALUES)
        converted = st.sampled_from([value.to_sparse(), value.numpy(), value.tolist()])
        return self.draw(draw_tensor(value) | converted | INVALID_VALUES)


MUTATORS = st.builds(Mutator, st.data())


@st.composite
def draw_tensor(draw, value):
    """Return a copy of a tensor with another dtype, shape or element."""
    change = draw(st.sampled_from(["element", "dtype", "shape"]))
    if change == "dtype":
        return value.to(draw(st.sampled_from(DTYPES)), copy=True)
    if change == "shape" or value.numel() == 0:
        slices = [value[1:], value[..., 1:], value[:0]]
        reshaped = [value[None], value.flatten(), value.transpose(0, -1), value.sum()]
        return draw(st.sampled_from([*slices, *reshaped]))
    element = draw(st.sampled_from([*INVALID_INTEGERS, *INVALID_FLOATS]))
    if isinstance(element, float):
        value = value.double()
    elif value.dtype != torch.bool and not value.is_floating_point():
        value = value.long()
    index = draw(st.integers(0, value.numel() - 1))
    return value.put(torch.tensor(index), value.new_tensor(element))


def is_validation_error(error, names):
    """Return whether the package raised it, with a requirement or a fix for a name."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = str(error)
    return (
        "torch_geometric_product" in Path(frame.filename).parts
        and re.search("; | must | needs ", message) is not None
        and any(re.search(rf"\b{name}", message) for name in names)
    )
