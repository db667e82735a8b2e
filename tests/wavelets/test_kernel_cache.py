"""A fit gives the same bits with newly compiled kernels and with cached ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import multiprocessing
from torch_geometric_product import ProductGraph, WaveletBasis

def print_checksum():
    print(WaveletBasis.from_product(ProductGraph.grid(90)).checksum)

for _ in range(2):  # the first process fills the cache, and the second reads it
    process = multiprocessing.get_context("fork").Process(target=print_checksum)
    process.start()
    process.join()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_basis_does_not_depend_on_the_kernel_cache(tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)},
    )
    cold, warm = output.split()
    assert cold == warm
    assert any(tmp_path.rglob("*learn_angles*"))
