"""A fitted factorization: its tensors, its products and its validation."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_geometric_product._compat import to_array
from torch_geometric_product._migrations.mmf import (
    CoreInverse as _CoreInverse,  # noqa: F401 (for pickles)
)
from torch_geometric_product._migrations.mmf import migrate_mmf
from torch_geometric_product._serialization import Serializable
from torch_geometric_product._validation import to_tensor
from torch_geometric_product.mmf import storage
from torch_geometric_product.mmf.matrix import MAX_DENSE_ROWS
from torch_geometric_product.mmf.operator import MMFOperator
from torch_geometric_product.mmf.policy import MMFPolicy
from torch_geometric_product.mmf.selection import schedule_stages

_INDEX_DIMS = {"rotation_index": 2, "core_index": 1, "stage": 1}
_DIMS = _INDEX_DIMS | {"rotations": 3, "core": 2, "diagonal": 1}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MMF(Serializable):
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

    _derived_names = ("_operator",)
    _migrate_state = staticmethod(migrate_mmf)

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
        return to_array(self.core).dtype

    def analyze(self, x: Tensor | ndarray) -> Tensor:
        """Return the wavelet coefficients :math:`Ux`, for ``x`` of ``[n, ...]``."""
        return self._apply(x, MMFOperator.analyze)

    def synthesize(self, x: Tensor | ndarray) -> Tensor:
        r"""Return the signal :math:`U^\top x` that has the coefficients ``x``."""
        return self._apply(x, MMFOperator.synthesize)

    def __matmul__(self, x: Tensor | ndarray) -> Tensor:
        r"""Return :math:`U^\top H U x`, for ``x`` of shape ``[n, ...]``."""
        return self._apply(x, MMFOperator.multiply)

    def matvec(self, x: ndarray) -> ndarray:
        """Return ``self @ x`` as a NumPy array. SciPy calls this method."""
        return to_array(self @ x)

    rmatvec = rmatmat = matvec  # the operator is symmetric

    def solve(self, x: Tensor | ndarray) -> Tensor:
        r"""Return :math:`(U^\top H U)^{-1} x`, for ``x`` of shape ``[n, ...]``.

        This is the exact inverse of the approximation, so it can precondition an
        iterative solver for :math:`A`. It raises ``ValueError`` if :math:`H` is
        singular to working precision. The first call inverts the core, and later calls
        reuse that inverse.
        """
        return self._apply(x, MMFOperator.solve)

    def reconstruct(self) -> Tensor:
        r"""Return :math:`U^\top H U` as a dense ``[n, n]`` matrix."""
        if self.num_nodes > MAX_DENSE_ROWS:
            raise ValueError(
                f"reconstruct() supports at most {MAX_DENSE_ROWS:,} rows, but the "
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
        self, value: Tensor | ndarray, method: Callable[[MMFOperator, Tensor], Tensor]
    ) -> Tensor:
        operator = self._get_operator()
        x = to_tensor(value, "x")
        is_real_and_dense = x.layout == torch.strided and not x.is_complex()
        if x.shape[:1] != (self.num_nodes,) or not is_real_and_dense:
            raise ValueError(
                f"x must be dense and real, with shape [{self.num_nodes}, ...], but is "
                f"{x.dtype} {x.layout} with shape {list(x.shape)}; put the nodes first"
            )
        columns = x.cpu().reshape(self.num_nodes, x.shape[1:].numel())
        if columns.size(1) == 1 and not isinstance(value, Tensor):  # needs no gradient
            columns = columns[:, 0]
        y = method(operator, columns.to(torch.promote_types(x.dtype, self.core.dtype)))
        if x.is_mps:  # which has no float64
            y = y.float()
        return y.reshape(x.shape).to(x.device)

    def _get_operator(self) -> MMFOperator:
        """Return the cached operator, or a new one if a tensor has changed in place."""
        tensors = {name: getattr(self, name) for name in _DIMS}
        operator = getattr(self, "_operator", None)
        if operator is None or not operator.matches(tensors):
            _validate_tensors(self)
            operator = MMFOperator(tensors)
            object.__setattr__(self, "_operator", operator)
        return operator


def validate_mmf(mmf: MMF) -> MMF:
    """Return ``mmf`` if it has nested index sets, orthogonal rotations and finite H."""
    if not isinstance(mmf, MMF):
        raise TypeError(f"mmf must come from fit_mmf, but is a {type(mmf).__name__}")
    _validate_tensors(mmf)
    index = to_array(mmf.rotation_index)
    count, k = index.shape
    _require_valid(mmf.drop in range(1, k), f"drop={mmf.drop!r} is not in [1, {k})")
    eliminated = index[:, : mmf.drop]
    step = np.arange(count)[:, None]
    last_step = np.full(mmf.num_nodes, count)
    last_step[eliminated] = step
    coordinates = np.sort(np.append(eliminated, to_array(mmf.core_index)))
    stage = schedule_stages(index, np.zeros(mmf.num_nodes, np.int64))
    _require_valid(
        np.array_equal(coordinates, np.arange(mmf.num_nodes))
        and (mmf.core_index.diff() > 0).all()
        and (last_step[index] >= step).all()
        and np.diff(np.sort(index)).all()
        and np.array_equal(to_array(mmf.stage), np.sort(stage)),
        "rotation_index, stage and core_index do not describe nested index sets",
    )
    defect = mmf.rotations @ mmf.rotations.mT - torch.eye(k)
    _require_valid((defect.abs() < 1e-5).all(), "rotations are not orthogonal")
    return mmf


def _validate_tensors(mmf: MMF) -> None:
    """Check that H is finite, and the dtypes, shapes and indices that kernels trust."""
    for name, dim in _DIMS.items():
        value = getattr(mmf, name)
        dtypes = (
            [torch.int64] if name in _INDEX_DIMS else [torch.float32, torch.float64]
        )
        if not (
            isinstance(value, Tensor)
            and (value.is_cpu, value.layout, value.dim()) == (True, torch.strided, dim)
            and value.dtype in dtypes
            and not value.requires_grad
        ):
            expected = f"a constant, dense {dim}-D CPU tensor with a dtype in {dtypes}"
            _require_valid(False, f"{name} must be {expected}, but is {value!r:.80}")
    count, k = mmf.rotation_index.shape
    indices = torch.cat([getattr(mmf, name).flatten() for name in _INDEX_DIMS])
    _require_valid(
        mmf.rotations.shape == (count, k, k)
        and mmf.stage.shape == (count,)
        and mmf.core.shape == mmf.core_index.shape * 2
        and ((indices >= 0) & (indices < mmf.num_nodes)).all(),
        "the shapes of its tensors are inconsistent, or an index is out of range",
    )
    is_finite = mmf.core.isfinite().all() and mmf.diagonal.isfinite().all()
    _require_valid(is_finite, "core or diagonal is not finite")


def _require_valid(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(f"the MMF is corrupted: {problem}; call fit_mmf again")
