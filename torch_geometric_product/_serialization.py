"""The pickled form of the public classes."""

from typing import Any, ClassVar

type State = dict[str, Any]

FORMAT_VERSION = 3
_VERSION_KEY = "_format_version"  # formats 1 and 2 lack it


class Serializable:
    """Pickles constructor arguments and torch's own state, but no derived attribute.

    A subclass computes what follows from its constructor's arguments in
    ``_derive_attributes``. Those attributes are never stored, so they can change
    between releases. Every other attribute, private or not, is part of the stored
    format. List this class before ``Module`` in the bases.
    """

    _derived_names: ClassVar[tuple[str, ...]] = ()

    def _derive_attributes(self) -> None:
        """Set the attributes in ``_derived_names``."""

    @staticmethod
    def _migrate_state(state: State) -> State:
        """Convert a state of format 1 or 2, with a function of ``_migrations``."""
        return state

    def __getstate__(self) -> State:
        state: Any = super().__getstate__() or {}
        stored = {k: v for k, v in state.items() if k not in self._derived_names}
        return stored | {_VERSION_KEY: FORMAT_VERSION}

    def __setstate__(self, state: State) -> None:
        state = dict(state)
        version = state.pop(_VERSION_KEY, None)
        if version is None:
            state = self._migrate_state(state)
        elif version > FORMAT_VERSION:
            raise ValueError(
                f"the stored {type(self).__name__} has format {version}, but this "
                f"release reads up to {FORMAT_VERSION}; upgrade torch_geometric_product"
            )
        restore_state = getattr(super(), "__setstate__", vars(self).update)
        restore_state(state)
        self._derive_attributes()
