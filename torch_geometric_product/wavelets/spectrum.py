"""Computes the entries of Wᵀ L W that both fits need, from products with probes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray


class ProjectedLaplacian(NamedTuple):
    """The matrix Wᵀ L W, given by its product with a few columns at a time."""

    multiply: Callable[[ndarray], ndarray]  # may overwrite its argument
    probes: ndarray  # [n, columns]: the workspace that ``multiply`` receives

    def compute_diagonal(
        self, nodes: ndarray, amplitude: ndarray, probe_count: int
    ) -> ndarray:
        """Return the frequencies of the wavelets ``nodes``.

        They are exact with a probe for each wavelet. Otherwise wavelets share probes,
        and the entries between them cancel on average, given random signs in
        ``amplitude``.
        """
        probe = np.arange(len(nodes)) % probe_count
        diagonal = np.empty(len(nodes))
        for rows, columns, image in self._iterate_images(nodes, probe, amplitude):
            diagonal[rows] = image[nodes[rows], columns]
        return np.maximum(diagonal / amplitude, 0)

    def compute_core_blocks(self, cores: list[ndarray]) -> list[ndarray]:
        """Return the blocks ``[C, m, m]`` on each stack of coordinates ``[C, m]``.

        The rows of all the stacks must lie in different components, which share probes.
        """
        nodes = np.concatenate(cores, axis=None)
        probe = np.concatenate([np.arange(core.size) % core.shape[1] for core in cores])
        blocks = [np.empty((*core.shape, core.shape[1])) for core in cores]
        images = self._iterate_images(nodes, probe, np.ones(len(nodes)))
        width = self.probes.shape[1]
        for index, (_, _, image) in enumerate(images):
            for core, block in zip(cores, blocks, strict=True):
                columns = block[:, :, index * width : (index + 1) * width]
                columns[:] = image[core, : columns.shape[2]]
        return blocks

    def _iterate_images(
        self, nodes: ndarray, probe: ndarray, amplitude: ndarray
    ) -> Iterator[tuple[ndarray, ndarray, ndarray]]:
        """Yield Wᵀ L W X for ``X[nodes, probe] = amplitude``, in chunks of columns.

        Each chunk follows the indices into ``nodes`` that it covers, and their columns.
        """
        chunk, column = np.divmod(probe, self.probes.shape[1])
        for index in range(chunk.max(initial=-1) + 1):
            (rows,) = (chunk == index).nonzero()
            self.probes.fill(0)
            self.probes[nodes[rows], column[rows]] = amplitude[rows]
            yield rows, column[rows], self.multiply(self.probes)
