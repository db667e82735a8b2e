"""Infrastructure for the numba kernels: compilation, SIMD intrinsics and threads.

Only this package imports numba. That takes longer than importing everything else, so
each package loads its kernels on first use, through one ``LazyLoader``.
"""
