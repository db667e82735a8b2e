"""Decorators that compile the numba kernels, and their on-disk cache."""

import ast
import contextlib
import functools
import inspect
import pickle
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.compiler import Compiler, CompileResult
from tqdm import tqdm

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_SCALAR_TYPES = types.NoneType, types.Boolean, types.Number


class _RecoveringCache(FunctionCache):
    """Recompiles a kernel whose cache file is truncated, as after a full disk."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except EOFError, pickle.UnpicklingError:
            self.flush()
            return None


class _KernelCompiler(Compiler):
    """Runs only for a kernel that is not in the cache."""

    def compile_extra(self, function: Callable) -> CompileResult:
        with _show_status(f"Compiling {function.__name__} (cached for later runs)"):
            result = super().compile_extra(function)
        # To convert these types, numba runs Python code and ignores its exceptions. A
        # KeyboardInterrupt that arrived during the kernel would become a SystemError.
        output = result.signature.return_type
        if isinstance(output, types.BaseAnonymousTuple):
            is_scalar = all(isinstance(item, _SCALAR_TYPES) for item in output)
        else:
            is_scalar = isinstance(output, _SCALAR_TYPES)
        if not is_scalar:
            raise TypeError(
                f"kernel {function.__name__} must return None or numbers, but returns "
                f"{output}; write to an array that the caller passes"
            )
        return result


def _show_status(text: str) -> contextlib.AbstractContextManager:
    """Show a line on stderr until the context exits, if stderr is a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        return contextlib.nullcontext()
    return tqdm(desc=text, bar_format="{desc}", leave=False)


def _jit(function: Callable, allocates: bool = False, **options: Any) -> Any:
    # Without reference counts, passing arrays to a helper is free, and compilation
    # takes half as long.
    defaults = {"_nrt": allocates, "error_model": "numpy", "no_cfunc_wrapper": True}
    return numba.njit(function, **defaults | options)


def kernel(function: Callable | None = None, **options: Any) -> Any:
    """Compile on the first call, without the GIL, and cache the result on disk.

    Pass ``allocates=True`` if the function creates arrays, lists or sets. Kernels are
    serial, since numba's thread pool kills forked DataLoader workers.
    """
    if function is None:
        return functools.partial(kernel, **options)
    # numba names a cache entry after the function, and watches only that function's
    # file. With the checksum in the name, editing a helper recompiles its callers.
    function.__qualname__ += f"_{_compute_checksum(Path(inspect.getfile(function))):x}"
    compiled = _jit(function, nogil=True, pipeline_class=_KernelCompiler, **options)
    with contextlib.suppress(RuntimeError):  # no cache directory is writable
        compiled._cache = _RecoveringCache(function)
    return compiled


def helper(function: Callable | None = None, **options: Any) -> Any:
    """Compile a function that only kernels call, which takes less time."""
    if function is None:
        return functools.partial(helper, **options)
    return _jit(function, no_cpython_wrapper=True, **options)


# These may fuse and reorder floating-point operations.
_FAST_MATH = {"contract", "reassoc", "nsz"}
fast_kernel: Any = functools.partial(kernel, fastmath=_FAST_MATH)
fast_helper: Any = functools.partial(helper, fastmath=_FAST_MATH)


@functools.cache
def _compute_checksum(path: Path) -> int:
    """Return the checksum of a module and of all the package's modules it imports."""
    sources: dict[Path, bytes] = {}
    pending = [path]
    while pending:
        path = pending.pop()
        if path not in sources:
            sources[path] = path.read_bytes()
            pending += _find_imports(sources[path].decode())
    return zlib.crc32(b"".join(sorted(sources.values())))


@functools.cache
def _find_imports(source: str) -> list[Path]:
    """Return the files of the package that a module's absolute imports name."""
    files = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.module:
            package, *parts = node.module.split(".")
            if package == _PACKAGE_DIRECTORY.name:
                module = _PACKAGE_DIRECTORY.joinpath(*parts)
                files += [module.with_suffix(".py"), module / "__init__.py"]
                files += [module / f"{alias.name}.py" for alias in node.names]
    return [file for file in files if file.is_file()]
