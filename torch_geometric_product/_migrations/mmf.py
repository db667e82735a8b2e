"""Earlier pickles of ``MMF``."""

from typing import Any, NamedTuple

type State = dict[str, Any]


class CoreInverse(NamedTuple):
    """The cache of ``MMF.solve`` in format 2."""

    core: object
    eigenvalues: object
    inverse: object


def migrate_mmf(state: State) -> State:
    state.pop("_core_inverse", None)
    return state
