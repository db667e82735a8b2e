"""Simulates a CUDA or MPS device, with real values, on a machine that has neither.

A simulated tensor is a plain ``Tensor`` with the device's dispatch key, whose storage
is host memory, so ``is_cuda``, ``numpy()``, autocast and autograd are torch's own. Each
operator that torch implements for the device runs its CPU kernel instead.

The simulation rejects mixed devices, operators that have no kernel for the device, and
float64 on MPS. It records operator launches and host synchronizations. It does not
reproduce the device's rounding, streams, memory limits or library bugs.

It cannot be uninstalled, so it needs a process of its own. This command runs the tests
that use the ``device`` fixture::

    pytest --simulate-device cuda tests
"""

import contextlib
import dataclasses
import functools
import sys
import warnings
from pathlib import Path

import torch
import torchgen
import yaml
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.devices.aliasing import CPU, create_alias, share_storage
from tests.devices.runtime import replace_cuda_runtime, replace_mps_runtime

aten = torch.ops.aten

_RUNTIMES = {"cuda": replace_cuda_runtime, "mps": replace_mps_runtime}
_LAYOUT_PREFIXES = ("", "Sparse", "SparseCsr")

# These operators read no values, so their CPU kernels accept simulated tensors.
_METADATA_OPERATORS = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "is_set_to"),
    *("set_", "_nnz", "sparse_dim", "dense_dim", "_dimI", "_dimV", "is_coalesced"),
    *("_coalesced_", "indices", "values", "_indices", "_values", "crow_indices"),
    *("col_indices", "ccol_indices", "row_indices", "view_as_complex", "permute"),
}
_ALLOCATING_OPERATORS = {"empty", "empty_strided", "resize_"}
_INDEXING_OPERATORS = {"index", "index_put_", "_index_put_impl_"}
_HOST_SCALAR_OPERATORS = {"fill_", "masked_fill_", "index_fill_", "where"}
_SYNCHRONIZING_OPERATORS = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "_coalesce"),
    *("_to_sparse", "_to_sparse_csr"),
}


@dataclasses.dataclass
class OperatorLog:
    """Entries such as ``"add at factor.py:12"``: an operator and the calling line."""

    launches: list[str] = dataclasses.field(default_factory=list)
    synchronizations: list[str] = dataclasses.field(default_factory=list)


_open_logs = []


@contextlib.contextmanager
def record_operators():
    """Yield the log of the operators that run on the simulated device in the block."""
    log = OperatorLog()
    _open_logs.append(log)
    try:
        yield log
    finally:
        _open_logs.pop()


@functools.cache
def install_device(device_type):
    """Simulate ``"cuda"`` or ``"mps"`` until the process exits.

    Import PyG first, since its imports query the CUDA driver. The returned library
    holds the kernels, and the cache keeps it alive.
    """
    _RUNTIMES[device_type]()
    torch.autograd.set_multithreading_enabled(False)
    device = torch.device(device_type, 0)
    library = torch.library.Library("aten", "IMPL")
    for prefix in _LAYOUT_PREFIXES:
        key = prefix + device_type.upper()
        cpu_keys = torch.DispatchKeySet(getattr(torch.DispatchKey, f"{prefix}CPU"))
        for operator in _list_operators(key):
            kernel = functools.partial(_run_kernel, operator, device, cpu_keys)
            with warnings.catch_warnings(action="ignore"):
                library.impl(operator, kernel, key, allow_override=True)
    return library


@functools.cache
def _read_native_functions():
    path = Path(torchgen.__path__[0], "packaged/ATen/native/native_functions.yaml")
    entries = yaml.load(path.read_text("utf-8"), yaml.CSafeLoader)
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def _list_operators(key):
    """Yield each operator for which torch has a kernel under a dispatch key."""
    entries = _read_native_functions()
    names = set()
    for name, entry in entries.items():
        delegate = entries.get(entry.get("structured_delegate"), {})
        key_lists = [*entry.get("dispatch", ()), *delegate.get("dispatch", ())]
        if any(key in key_list.split(", ") for key_list in key_lists):
            names.add(name)
    if key in ("CUDA", "MPS"):
        names.add("copy_")
    if key == "MPS":  # a build without MPS selects these instead of its convolution
        names |= {"convolution_overrideable", "convolution_backward_overrideable"}
    if key.endswith("CUDA"):  # only the dispatcher lists the generated kernels
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
            if name.startswith("aten::"):
                names.add(name.removeprefix("aten::"))
    for name in names:
        packet, _, overload = name.partition(".")
        yield getattr(getattr(aten, packet), overload or "default")


def _get_name(operator):
    return operator.overloadpacket.__name__


def _run_kernel(operator, device, cpu_keys, /, *args, **kwargs):
    with (
        _disable_current_modes(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        if _get_name(operator) in _METADATA_OPERATORS:
            return operator.redispatch(cpu_keys, *args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        _check_devices(operator, args, tensors)
        _record_operator(_get_name(operator), args, kwargs)
        return _run_on_host(operator, args, kwargs, tensors=tensors, device=device)


def _check_devices(operator, args, tensors):
    """Raise an error if a CPU tensor is passed where the real device accepts none."""
    name = _get_name(operator)
    if name == "copy_":
        return
    is_indexing = name in _INDEXING_OPERATORS
    accepts_scalar = (
        is_indexing
        or name in _HOST_SCALAR_OPERATORS
        or torch.Tag.pointwise in operator.tags
    )
    for tensor in tensors:
        is_index = is_indexing and any(tensor is index for index in args[1])
        is_scalar = accepts_scalar and tensor.dim() == 0
        if tensor.is_cpu and not is_index and not is_scalar:
            raise RuntimeError(f"{operator} got both CPU tensors and device tensors")


def _record_operator(name, args, kwargs):
    if name in _ALLOCATING_OPERATORS:
        return
    for log in _open_logs:
        entry = f"{name} at {_find_caller()}"
        log.launches.append(entry)
        if _is_synchronizing(name, args, kwargs):
            log.synchronizations.append(entry)


def _find_caller():
    frame = sys._getframe()
    while frame.f_back is not None:
        path = frame.f_code.co_filename
        if path != __file__ and "/torch/" not in path:
            break
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _is_synchronizing(name, args, kwargs):
    if name in _INDEXING_OPERATORS:
        indices = [index for index in args[1] if index is not None]
        return any(index.is_cpu or index.dtype == torch.bool for index in indices)
    if name == "copy_":
        target, source, *non_blocking = args
        is_transfer = target.device != source.device and target.numel() > 0
        return is_transfer and not any(non_blocking)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _SYNCHRONIZING_OPERATORS


def _run_on_host(operator, args, kwargs, *, tensors, device):
    """Call the CPU kernel on aliases of ``tensors``, and alias its outputs back."""
    aliases = {id(tensor): create_alias(tensor, CPU) for tensor in tensors}
    originals = {id(aliases[id(tensor)]): tensor for tensor in tensors}
    args, kwargs = tree_map_only(
        torch.Tensor, lambda tensor: aliases[id(tensor)], (args, kwargs)
    )
    if "device" in kwargs:
        kwargs["device"] = CPU
    for output in _list_resizable_outputs(operator, args, kwargs):
        if output.numel() == 0:
            output.set_()  # an alias cannot grow, so it gets a storage of its own

    def convert_output(output):
        # This includes a copy to a float64 CPU tensor (pytorch/pytorch#197715).
        if device.type == "mps" and output.dtype == torch.float64:
            raise TypeError(f"{operator} returns float64, which MPS does not support")
        original = originals.get(id(output))
        if original is None:
            _poison_allocation(operator, output)
            return create_alias(output, device)
        if original.layout == torch.strided and original.shape != output.shape:
            share_storage(original, output)
        return original

    outputs = _call_cpu_kernel(operator, args, kwargs)
    return tree_map_only(torch.Tensor, convert_output, outputs)


def _list_resizable_outputs(operator, args, kwargs):
    if _get_name(operator) == "resize_":
        return args[:1]
    names = [entry.name for entry in operator._schema.arguments if entry.is_out]
    return tree_leaves([kwargs[name] for name in names])


def _poison_allocation(operator, output):
    """Fill uninitialized memory with NaN, which exposes any read of it."""
    is_dense_float = output.layout == torch.strided and output.is_floating_point()
    if _get_name(operator) in _ALLOCATING_OPERATORS and is_dense_float:
        output.fill_(torch.nan)


def _call_cpu_kernel(operator, args, kwargs):
    """Call ``operator``, or an equivalent where only the device has a kernel."""
    if operator is aten.addmm.out and args[1].is_sparse_csr and args[1].itemsize == 2:
        out = kwargs.pop("out")
        return out.copy_(torch.addmm(*(arg.float() for arg in args), **kwargs))
    if operator is aten.linear_backward.default:
        x, grad, weight, _ = args
        grad_rows = grad.reshape(-1, grad.size(-1))
        grad_weight = grad_rows.t() @ x.reshape(-1, x.size(-1))
        return grad @ weight, grad_weight, grad_rows.sum(0)
    if operator is aten.convolution_overrideable.default:
        return aten.convolution(*args)
    if operator is aten.convolution_backward_overrideable.default:
        grad, x, weight, *options = args
        return aten.convolution_backward(grad, x, weight, [grad.size(1)], *options)
    if operator is aten._softmax.default and args[2]:  # half_to_float
        return operator(args[0].float(), args[1], False)
    if operator is aten._softmax_backward_data.default:
        return operator(*args[:3], args[0].dtype).to(args[3])
    if operator is aten._efficientzerotensor.default:  # it has no memory to alias
        return torch.zeros(*args, **kwargs)
    if operator is aten.remainder.Tensor:  # a scalar operand arrives unwrapped
        return torch.remainder(*args)
    return operator(*args, **kwargs)
