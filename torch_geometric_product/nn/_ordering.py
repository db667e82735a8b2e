"""The sequences of axes along which an ordering of ``ProductConv`` runs its convs."""

import math
from collections.abc import Sequence

from torch_geometric_product._validation import MAX_SEQUENCES, validate_integer

type AxisSequence = tuple[int | str, ...]


def list_sequences(order: str, axes: tuple[int, ...], depth: int) -> list[AxisSequence]:
    """Return the default sequences. A tree's are in lexicographic order."""
    if order != "tree":
        return [axes * depth] if order == "composition" else []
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
