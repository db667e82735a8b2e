"""The orderings of ``ProductConv``: which convs run in which sequence."""

import math
from collections.abc import Callable, Mapping, Sequence

from torch_geometric_product._validation import validate_integer

type AxisSequence = tuple[int | str, ...]
type Step = tuple[tuple[int, int], ...]
"""The convs whose outputs are added: each one's axis, and that axis's earlier uses."""
type Path = tuple[Step, ...]

MAX_SEQUENCES = 5_000
OFF_AXIS = -1  # in a sequence


def list_sum_paths(axes: Sequence[int], depth: int) -> list[Path]:
    return [tuple([tuple([(axis, use) for axis in axes]) for use in range(depth)])]


def list_sequence_paths(
    sequences: Sequence[AxisSequence], axis_of: Mapping[int | str, int]
) -> list[Path]:
    """Return one path for each sequence, with one conv in each step."""
    paths: list[Path] = []
    for sequence in sequences:
        axes = [axis_of[key] for key in sequence]
        steps = [((axis, axes[:i].count(axis)),) for i, axis in enumerate(axes)]
        paths.append(tuple(steps))
    return paths


def run_paths[T](
    paths: Sequence[Path],
    x: T,
    *,
    apply_step: Callable[[Step, T], T],
    activate: Callable[[T], T],
) -> list[T]:
    """Return the output of each path. Shared prefixes are computed once."""
    outputs = []
    results: dict[Path, T] = {}
    for path in paths:
        y = x
        for length, step in enumerate(path, start=1):
            if path[:length] in results:
                y = results[path[:length]]
                continue
            y = apply_step(step, y)
            if length < len(path):
                y = activate(y)
            if len(paths) > 1:
                results[path[:length]] = y
        outputs.append(y)
    return outputs


def list_sequences(order: str, axes: tuple[int, ...], depth: int) -> list[AxisSequence]:
    """Return the default sequences. A tree's are in lexicographic order."""
    if order == "sum":
        return []
    if order == "composition":
        return [axes * depth]
    length = len(axes) * depth
    log_count = math.lgamma(length + 1) - len(axes) * math.lgamma(depth + 1)
    if log_count > math.log(MAX_SEQUENCES):
        raise ValueError(
            f"a tree of depth={depth} on {len(axes)} factors has more than "
            f"{MAX_SEQUENCES:,} sequences; lower depth, or choose some with sequences="
        )
    sequences: list[AxisSequence] = [()]
    for _ in range(length):
        sequences = [(*s, i) for s in sequences for i in axes if s.count(i) < depth]
    return sequences


def validate_sequences(
    sequences: Sequence[Sequence[int | str]],
    alphabets: Sequence[AxisSequence],
    depth: int,
) -> list[AxisSequence]:
    """Check that each sequence has every key of one alphabet ``depth`` times."""
    if not isinstance(sequences, list | tuple):
        raise TypeError(f"sequences must be a list of lists, but is {sequences!r}")
    validate_integer(len(sequences), "the number of sequences", 1, MAX_SEQUENCES)
    for sequence in sequences:
        if not isinstance(sequence, list | tuple) or not any(
            len(sequence) == len(keys) * depth
            and all(sequence.count(key) == depth for key in keys)
            for keys in alphabets
        ):
            raise ValueError(
                f"each of sequences must list each of {alphabets[0]} depth={depth} "
                f"times, but one is {sequence!r}"
            )
    return [tuple(sequence) for sequence in sequences]
