"""A fitted factorization: its tensors, its products and its validation."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch_geometric.lazy_loader import LazyLoader

from torch_geometric_product._validation import MAX_DENSE_MMF_ROWS, to_tensor
from torch_geometric_product.mmf import storage
from torch_geometric_product.mmf.policy import MMFPolicy
from torch_geometric_product.mmf.selection import schedule_stages

_kernels = LazyLoader("_kernels", globals(), f"{__package__}._kernels")

_INDEX_DIMS = {"rotation_index": 2, "core_index": 1, "stage": 1}
_VALUE_DIMS = {"rotations": 3, "core": 2, "diagonal": 1}
_VALUE_DTYPES = [torch.float32, torch.float64]

type _InPlaceMap = Callable[[ndarray], None]  # a linear map of [n, columns]


class _CoreInverse(NamedTuple):
    core: ndarray  # a copy, which detects a later change in place
    eigenvalues: ndarray
    inverse: ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MMF:
    r"""A factorization :math:`A \approx U^\top H U`, as :func:`fit_mmf` returns it.

    :math:`U = U_L \cdots U_1`, where step :math:`l` is
    ``x[rotation_index[l]] = rotations[l] @ x[rotation_index[l]]``. :math:`H` is
    diagonal except for its core. All tensors are on the CPU.

    An ``MMF`` is a linear operator: it has ``shape``, ``@`` and :meth:`solve`, and
    ``scipy.sparse.linalg.aslinearoperator`` accepts it.

    Attributes:
        rotation_index: ``[L, k]``. Each row's first ``drop`` entries are eliminated.
        rotations: ``[L, k, k]``, each orthogonal.
        stage: ``[L]``, increasing from 0. The rotations of one stage are disjoint.
        drop: The number of coordinates that each rotation eliminates.
        core_index: ``[c]``, the coordinates that are never eliminated.
        core: ``[c, c]``, the block of :math:`H` on ``core_index``.
        diagonal: ``[n]``, the diagonal of :math:`H`.
        error: :math:`\lVert A - U^\top H U \rVert_F`.
        error_is_estimate: Whether ``error`` is estimated from random probes.
        history: ``[steps + 1]``, the error after selection and after each step.
        rewards: ``[batches, 8]``, minus the error of each episode of a policy after
            up to 8 steps of refinement, or ``None``.
        policy: The :class:`MMFPolicy` that sampled those episodes, or ``None``.

    Example:
        >>> from torch_geometric_product import fit_mmf
        >>> mmf, b = fit_mmf(torch.eye(8) + 0.1), torch.arange(8.0)
        >>> torch.allclose(mmf @ mmf.solve(b), b, atol=1e-4)
        True
    """

    rotation_index: Tensor
    rotations: Tensor
    stage: Tensor
    drop: int
    core_index: Tensor
    core: Tensor
    diagonal: Tensor
    error: float
    error_is_estimate: bool
    history: Tensor
    rewards: Tensor | None = None
    policy: MMFPolicy | None = None

    @property
    def num_nodes(self) -> int:
        return self.diagonal.size(0)

    @property
    def num_stages(self) -> int:
        return int(self.stage[-1]) + 1 if len(self.stage) else 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_nodes, self.num_nodes

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype of the values, as SciPy expects of a linear operator."""
        return self.core.numpy().dtype

    def analyze(self, x: Tensor | ndarray) -> Tensor:
        """Return the wavelet coefficients :math:`Ux`, for ``x`` of ``[n, ...]``."""
        return self._apply(x, self._rotate, self._rotate_back)

    def synthesize(self, x: Tensor | ndarray) -> Tensor:
        r"""Return the signal :math:`U^\top x` that has the coefficients ``x``."""
        return self._apply(x, self._rotate_back, self._rotate)

    def __matmul__(self, x: Tensor | ndarray) -> Tensor:
        r"""Return :math:`U^\top H U x`, for ``x`` of shape ``[n, ...]``."""
        return self._apply(x, self._multiply, self._multiply)

    def matvec(self, x: ndarray) -> ndarray:
        """Return ``self @ x`` as a NumPy array. SciPy calls this method."""
        return (self @ x).numpy(force=True)

    rmatvec = rmatmat = matvec  # the operator is symmetric

    def solve(self, x: Tensor | ndarray) -> Tensor:
        r"""Return :math:`(U^\top H U)^{-1} x`, for ``x`` of shape ``[n, ...]``.

        This is the exact inverse of the approximation, so it can precondition an
        iterative solver for :math:`A`. It raises ``ValueError`` if :math:`H` is
        singular to working precision. The first call inverts the core, and later calls
        reuse that inverse.
        """
        return self._apply(x, self._solve, self._solve)

    def reconstruct(self) -> Tensor:
        r"""Return :math:`U^\top H U` as a dense ``[n, n]`` matrix."""
        if self.num_nodes > MAX_DENSE_MMF_ROWS:
            raise ValueError(
                f"reconstruct() supports at most {MAX_DENSE_MMF_ROWS:,} rows, but the "
                f"MMF has {self.num_nodes:,}; multiply by it with mmf @ x"
            )
        return self @ torch.eye(self.num_nodes, dtype=self.core.dtype)

    def save(self, file: storage.File) -> None:
        """Write a file that ``torch.load(file, weights_only=True)`` can read."""
        weights = None if self.policy is None else dict(self.policy.state_dict())
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        storage.write_file(file, "MMF", fields | {"policy": weights})

    @classmethod
    def load(cls, file: storage.File) -> MMF:
        """Read a file from :meth:`save`. A corrupted file raises ``ValueError``."""
        names = [field.name for field in dataclasses.fields(cls)]
        fields = storage.read_file(file, "MMF", names)
        if fields["policy"] is not None:
            fields["policy"] = MMFPolicy._from_weights(fields["policy"])
        return validate_mmf(cls(**fields))

    def __repr__(self) -> str:
        rotation_count, k = self.rotation_index.shape
        return (
            f"MMF(num_nodes={self.num_nodes}, k={k}, drop={self.drop}, "
            f"core_size={len(self.core_index)}, rotations={rotation_count}, "
            f"stages={self.num_stages}, "
            f"error{'≈' if self.error_is_estimate else '='}{self.error:.4g})"
        )

    def _apply(
        self, value: Tensor | ndarray, function: _InPlaceMap, adjoint: _InPlaceMap
    ) -> Tensor:
        _validate_layout(self)
        x = to_tensor(value, "x")
        is_real_and_dense = x.layout == torch.strided and not x.is_complex()
        if x.shape[:1] != (self.num_nodes,) or not is_real_and_dense:
            raise ValueError(
                f"x must be dense and real, with shape [{self.num_nodes}, ...], but is "
                f"{x.dtype} {x.layout} with shape {list(x.shape)}; put the nodes first"
            )
        x = x.to(torch.promote_types(x.dtype, self.core.dtype))
        # An array has no gradient, and SciPy's solvers make many small calls.
        apply = _LinearMap.apply if isinstance(value, Tensor) else _LinearMap.forward
        return apply(x, function, adjoint)

    def _rotate(self, x: ndarray, inverse: bool = False) -> None:
        index = self.rotation_index.numpy()
        rotations = self.rotations.numpy().astype(x.dtype, copy=False)
        scratch = np.empty((index.shape[1], x.shape[1]), x.dtype)
        kernel = _kernels.rotate_rows
        if x.shape[1] == 1:
            kernel, x, scratch = _kernels.rotate_vector, x.ravel(), scratch.ravel()
        kernel(x, index, rotations, inverse, scratch)

    def _rotate_back(self, x: ndarray) -> None:
        self._rotate(x, inverse=True)

    def _multiply(self, x: ndarray) -> None:
        self._apply_in_basis(x, self.diagonal.numpy(), self.core.numpy())

    def _solve(self, x: ndarray) -> None:
        core, eigenvalues = self._invert_core(), self.diagonal.numpy().astype(float)
        eigenvalues[self.core_index.numpy()] = core.eigenvalues
        magnitude = np.abs(eigenvalues)
        tolerance = 8 * np.finfo(self.dtype).eps * magnitude.max(initial=0)
        if not (magnitude > tolerance).all():
            raise ValueError(
                f"the MMF is singular: |eigenvalue| ranges from {magnitude.min():.3g} "
                f"to {magnitude.max():.3g}; factorize matrix + shift * I instead"
            )
        self._apply_in_basis(x, 1 / eigenvalues, core.inverse)

    def _invert_core(self) -> _CoreInverse:
        core, cached = self.core.numpy(), vars(self).get("_core_inverse")
        if cached is None or not np.array_equal(cached.core, core):
            _require_valid(np.isfinite(core).all(), "core is not finite")
            eigenvalues, vectors = np.linalg.eigh(core.astype(float))
            inverse = (vectors / eigenvalues) @ vectors.T
            cached = _CoreInverse(core.copy(), eigenvalues, inverse)
            vars(self)["_core_inverse"] = cached
        return cached

    def _apply_in_basis(self, x: ndarray, gain: ndarray, core: ndarray) -> None:
        """Multiply the core's coefficients by ``core``, and the others by ``gain``."""
        self._rotate(x)
        core_index = self.core_index.numpy()
        core_rows = core @ x[core_index]
        x *= gain[:, None]
        x[core_index] = core_rows
        self._rotate_back(x)


class _LinearMap(torch.autograd.Function):
    """Applies ``function`` to a copy of ``x``, and ``adjoint`` to the gradient."""

    @staticmethod
    def forward(x: Tensor, function: _InPlaceMap, adjoint: _InPlaceMap) -> Tensor:
        y = x.numpy(force=True).copy()
        with np.errstate(all="ignore"):  # as in torch, NaN propagates without a warning
            function(y.reshape(len(y), x.shape[1:].numel()))
        return torch.from_numpy(y).to(x.device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.function, ctx.adjoint = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _LinearMap.apply(grad, ctx.adjoint, ctx.function), None, None


def validate_mmf(mmf: MMF) -> MMF:
    """Return ``mmf`` if it has nested index sets, orthogonal rotations and finite H."""
    if not isinstance(mmf, MMF):
        raise TypeError(f"mmf must come from fit_mmf, but is a {type(mmf).__name__}")
    _validate_layout(mmf)
    index, rotations, n = mmf.rotation_index.numpy(), mmf.rotations, mmf.num_nodes
    count, k = index.shape
    _require_valid(mmf.drop in range(1, k), f"drop={mmf.drop!r} is not in [1, {k})")
    eliminated, step = index[:, : mmf.drop], np.arange(count)[:, None]
    last_step = np.full(n, count)
    last_step[eliminated] = step
    _require_valid(
        np.array_equal(np.sort(np.append(eliminated, mmf.core_index)), np.arange(n))
        and (mmf.core_index.diff() > 0).all()
        and (last_step[index] >= step).all()
        and np.diff(np.sort(index)).all()
        and np.array_equal(
            mmf.stage, np.sort(schedule_stages(index, np.zeros(n, int)))
        ),
        "rotation_index, stage and core_index do not describe nested index sets",
    )
    defect = rotations @ rotations.mT - torch.eye(k)
    _require_valid((defect.abs() < 1e-5).all(), "rotations are not orthogonal")
    is_finite = mmf.core.isfinite().all() and mmf.diagonal.isfinite().all()
    _require_valid(is_finite, "core or diagonal is not finite")
    return mmf


def _validate_layout(mmf: MMF) -> None:
    """Check the dtypes, shapes and index ranges, which the kernels do not check."""
    for name, dim in (_INDEX_DIMS | _VALUE_DIMS).items():
        value = getattr(mmf, name)
        dtypes = [torch.int64] if name in _INDEX_DIMS else _VALUE_DTYPES
        if not (
            isinstance(value, Tensor)
            and (value.is_cpu, value.layout, value.dim()) == (True, torch.strided, dim)
            and value.dtype in dtypes
            and not value.requires_grad
        ):
            expected = f"a constant, dense {dim}-D CPU tensor with a dtype in {dtypes}"
            _require_valid(False, f"{name} must be {expected}, but is {value!r:.80}")
    count, k = mmf.rotation_index.shape
    # As unsigned integers, negative indices are out of range too.
    indices = (getattr(mmf, name).numpy().view(np.uint64) for name in _INDEX_DIMS)
    _require_valid(
        mmf.rotations.shape == (count, k, k)
        and mmf.stage.shape == (count,)
        and mmf.core.shape == mmf.core_index.shape * 2
        and all(not i.size or i.max() < mmf.num_nodes for i in indices),
        "the shapes of its tensors are inconsistent, or an index is out of range",
    )


def _require_valid(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(f"the MMF is corrupted: {problem}; call fit_mmf again")
