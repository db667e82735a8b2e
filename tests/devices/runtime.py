"""Makes torch accept tensors of a device whose driver is absent.

These functions patch torch's C++ device hooks until the process exits.
"""

import ctypes
import functools
import sys
from pathlib import Path

import torch

_VIRTUAL_METHOD_INDEX = {"isBuilt": 2, "hasPrimaryContext": 4}
_VTABLE_HEADER_LENGTH = 2  # the offset to the top and the type information
_VTABLE_LENGTH = 128  # an upper bound
_DEVICE_TYPE_COUNT = 21

_permanent_objects = []  # C++ holds pointers to these


@functools.cache
def get_skip_reason():
    """Return why this machine cannot simulate a device, or None if it can."""
    if sys.platform != "linux" or torch.version.cuda is None:
        return "the simulation needs the Linux CUDA wheel of torch"
    if torch.accelerator.is_available():
        return "the simulation would replace the kernels of a real device"
    return None


def replace_cuda_runtime():
    torch._C._ensureCUDADeviceGuardSet()
    _override_hooks("CUDA", hasPrimaryContext=False)
    torch.backends.cudnn.enabled = False
    torch.cuda._lazy_init = lambda *_: None
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.is_bf16_supported = lambda *_, **__: True
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_device = lambda: 0
    torch.cuda._exchange_device = lambda _: 0
    torch.cuda._maybe_exchange_device = lambda _: 0
    torch.UntypedStorage.clone = _clone_storage


def replace_mps_runtime():
    device_types = torch._C._autograd.DeviceType

    class DeviceGuard(torch._C._acc.DeviceGuard):
        def type_(self):
            return device_types.MPS

    # Python can register a guard only for PrivateUse1, so that entry is copied.
    guard = DeviceGuard()
    _permanent_objects.append(guard)
    torch._C._acc.register_python_privateuseone_device_guard(guard)
    symbol = "_ZN3c104impl26device_guard_impl_registryE"
    registry_type = ctypes.c_void_p * _DEVICE_TYPE_COUNT
    registry = registry_type.in_dll(_load_library("c10"), symbol)
    registry[int(device_types.MPS)] = registry[int(device_types.PrivateUse1)]
    _override_hooks("CUDA", isBuilt=False)
    _override_hooks("MPS", isBuilt=True, hasPrimaryContext=False)


def _override_hooks(device_name, **results):
    """Make virtual methods of a device's AcceleratorHooksInterface return constants."""
    function_name = f"get{device_name}Hooks"
    symbol = f"_ZN2at6detail{len(function_name)}{function_name}Ev"
    get_hooks = _load_library("torch_cpu")[symbol]
    get_hooks.restype = ctypes.c_void_p
    vtable_pointer = ctypes.c_void_p.from_address(get_hooks())
    header_size = _VTABLE_HEADER_LENGTH * ctypes.sizeof(ctypes.c_void_p)
    vtable_type = ctypes.c_void_p * _VTABLE_LENGTH
    vtable = vtable_type(*vtable_type.from_address(vtable_pointer.value - header_size))
    for name, result in results.items():
        method = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda result=result: result)
        index = _VTABLE_HEADER_LENGTH + _VIRTUAL_METHOD_INDEX[name]
        vtable[index] = ctypes.cast(method, ctypes.c_void_p)
        _permanent_objects.extend([vtable, method])
    vtable_pointer.value = ctypes.addressof(vtable) + header_size


def _load_library(name):
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / f"lib{name}.so"))


def _clone_storage(storage):
    """Copy through an operator, since deepcopy would call the device's allocator."""
    data = torch.empty(0, dtype=torch.uint8, device=storage.device)
    data.set_(storage, 0, (storage.nbytes(),), (1,))
    return data.clone().untyped_storage()
