"""Earlier pickles of ``MMF``, ``MMFWavelets`` and ``AddWaveletPE``."""

from typing import NamedTuple

from torch_geometric_product._serialization import State


class CoreInverse(NamedTuple):
    """``mmf.result._CoreInverse``: the cache of ``MMF.solve`` in format 2."""

    core: object
    eigenvalues: object
    inverse: object


class Recipe:
    """``wavelets.fit.Recipe``: the arguments of ``MMFWavelets`` in format 1."""

    normalization = "sym"
    entries_per_node = None


def migrate_mmf(state: State) -> State:
    state.pop("_core_inverse", None)
    return state


def migrate_mmf_wavelets(state: State) -> State:
    config = state.pop("_recipe", None) or state.pop("_config")
    names = "matrix", "normalization", "entries_per_node", "dtype", "options"
    return state | {name: getattr(config, name) for name in names}


def migrate_add_wavelet_pe(state: State) -> State:
    config = state.pop("_config")
    return state | {
        "normalization": config.normalization,
        "entries_per_node": config.entries_per_node,
        "progress": True,
        **config.options,
    }
