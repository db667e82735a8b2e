"""Views of the same host memory as a CPU tensor and as a tensor of another device."""

import ctypes

import torch

CPU = torch.device("cpu")

_DLPACK_DEVICE_TYPES = {"cuda": 2, "mps": 8}
_DLPACK_DEVICE_OFFSET = 8  # in a DLTensor, the device type follows the data pointer

_get_capsule_pointer = ctypes.PYFUNCTYPE(
    ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)(("PyCapsule_GetPointer", ctypes.pythonapi))


def create_alias(tensor, device):
    """Return a tensor on ``device`` that shares the memory of ``tensor``."""
    if tensor.device == device:
        return tensor
    if tensor.layout != torch.strided:
        return _create_sparse_alias(tensor, device)
    alias = share_storage(_create_empty(tensor.dtype, device), tensor)
    torch._C._set_conj(alias, tensor.is_conj())  # matrix products take lazy conjugates
    return alias


def share_storage(target, source):
    """Make ``target`` a view of the memory of ``source``, on its own device."""
    owner = source.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), target.device, owner.nbytes()
    )
    storage.owner = owner  # keeps the memory allocated
    view = (storage, source.storage_offset(), source.shape, source.stride())
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        torch.DispatchKeySet(torch.DispatchKey.CPU), target, *view
    )
    return target


def _create_empty(dtype, device):
    """Create a tensor without the device's allocator, by relabeling a DLPack one."""
    tensor = torch.empty(0, dtype=dtype, device=CPU)
    if device == CPU:
        return tensor
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    address = _get_capsule_pointer(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET
    ctypes.c_int32.from_address(address).value = _DLPACK_DEVICE_TYPES[device.type]
    return torch._C._from_dlpack(capsule)


def _create_sparse_alias(tensor, device):
    options = {"dtype": tensor.dtype, "layout": tensor.layout, "device": device}
    if tensor.layout == torch.sparse_coo:
        constructor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default
        return constructor.redispatch(
            torch.DispatchKeySet(torch.DispatchKey.SparseCPU),
            sparse_dim=tensor.sparse_dim(),
            dense_dim=tensor.dense_dim(),
            size=tensor.shape,
            indices=create_alias(tensor._indices(), device),
            values=create_alias(tensor._values(), device),
            is_coalesced=tensor.is_coalesced(),
            **options,
        )
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        arrays = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    else:
        arrays = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    aliases = [create_alias(array, device) for array in arrays]
    return torch.ops.aten._sparse_compressed_tensor_unsafe(
        *aliases, tensor.shape, **options
    )
