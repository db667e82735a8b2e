"""The kernel cache, and the kernels without the JIT."""

import importlib.util
import io
import os
import subprocess
import sys

import numpy as np
import pytest

from torch_geometric_product._jit import compile as jit

MODULE = """
from torch_geometric_product._jit.compile import kernel

@kernel
def add_one(x):
    return x + 1
"""


def import_kernel(path):
    spec = importlib.util.spec_from_file_location("cached_kernel", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.add_one


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("size", [0, 40])
def test_truncated_cache_file_is_rebuilt(tmp_path, suffix, size):
    path = tmp_path / "cached_kernel.py"
    path.write_text(MODULE)
    assert import_kernel(path)(1) == 2
    (file,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(file, size)
    assert import_kernel(path)(1) == 2
    reloaded = import_kernel(path)
    assert reloaded(1) == 2
    assert reloaded.stats.cache_hits


def test_checksum_covers_indirect_imports(tmp_path, monkeypatch):
    package = tmp_path / "package"
    (package / "other").mkdir(parents=True)
    (package / "kernel.py").write_text("from package.other import helper")
    (package / "other/helper.py").write_text("from package.constants import SIZE")
    monkeypatch.setattr(jit, "_PACKAGE_DIRECTORY", package)
    checksums = set()
    for size in (1, 2):
        (package / "constants.py").write_text(f"SIZE = {size}")
        checksums.add(jit._compute_checksum.__wrapped__(package / "kernel.py"))
    assert len(checksums) == 2


WITHOUT_JIT = """
import torch
from torch_geometric_product import ProductGraph, WaveletBasis, factorize, use_backend
from torch_geometric_product.nn import AnisotropicConv, WaveletConv

graph = ProductGraph.grid(3, 5)
assert factorize(graph.to_data()).shape == (3, 5)
x = torch.randn(2, 15, 3, requires_grad=True)
basis = WaveletBasis.from_product(graph)
for conv, argument in [(AnisotropicConv(3, 20), graph), (WaveletConv(3, 20), basis)]:
    results = []
    for backend in ("numba", "torch"):
        with use_backend(backend):
            y = conv(x, argument)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, conv.weight])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
"""


def test_kernels_run_with_the_jit_disabled():
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    command = [sys.executable, "-c", WITHOUT_JIT]
    assert subprocess.run(command, env=environment).returncode == 0


@pytest.mark.parametrize("result", ["x", "(x, x)", "(1, x)"])
def test_kernel_that_returns_an_array_is_rejected(tmp_path, result):
    """numba turns a KeyboardInterrupt in such a kernel into a SystemError."""
    path = tmp_path / "cached_kernel.py"
    path.write_text(MODULE.replace("x + 1", result))
    with pytest.raises(TypeError, match="must return None or numbers"):
        import_kernel(path)(np.zeros(2))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_shows_compilation(tmp_path, monkeypatch, is_terminal):
    path = tmp_path / "cached_kernel.py"
    path.write_text(MODULE)
    for is_cached in (False, True):
        stream = io.StringIO()
        stream.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stderr", stream)
        assert import_kernel(path)(1) == 2
        is_shown = "Compiling add_one" in stream.getvalue()
        assert is_shown == (is_terminal and not is_cached)
        assert "\n" not in stream.getvalue()
