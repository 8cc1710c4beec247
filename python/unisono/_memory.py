"""Tensors that the ranks of a host read with no copy, and giving such memory to DDP and FSDP2."""

import ctypes
import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from unisono._errors import Error
from unisono._native import Team

# A shorter buffer takes as long to copy as to read in place.
LONG = 256 << 10

_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_FSDP_COLLECTIVES = "torch.distributed.fsdp._fully_shard._fsdp_collectives"


def shared_tensor(team: Team, shape: Sequence[int], dtype: torch.dtype, is_pooled: bool) -> Tensor:
    length = math.prod(shape) * dtype.itemsize
    if length <= 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = team.allocate(length, is_pooled)
    memory = (ctypes.c_ubyte * length).from_address(block.address)
    vars(memory)["block"] = block
    # A new tensor on the storage is no view, which autograd would treat otherwise.
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, tuple(shape))


def is_called_by_autograd() -> bool:
    """Whether the caller's caller is C++ code in a backward pass, as DDP's reducer is."""
    frame = sys._getframe(1).f_back
    return frame is not None and frame.f_code is _BACKWARD


def move_bucket(team: Team, bucket: Tensor) -> None:
    """Moves one of DDP's buckets to shared memory, with the gradients that are views of it.

    This happens in the first backward pass that uses the bucket, so nobody has its address yet. A
    storage that has been moved, or that NumPy has seen, cannot be resized, and is left alone.
    """
    storage = bucket.untyped_storage()
    # Before PyTorch 2.12, nothing gives a storage other memory.
    if not hasattr(storage, "_swap_data_ptr_") or not storage.resizable():
        return
    # The bucket and `storage` are two users. A temporary tensor has no others.
    has_views = torch._C._storage_Use_Count(storage._cdata) > 2
    if has_views and bucket.nbytes == storage.nbytes() and not storage.is_shared():
        try:
            shared = shared_tensor(team, [bucket.nbytes], torch.uint8, False).untyped_storage()
        except Error:
            return  # The call works on any memory, and reports a group that has been destroyed.
        shared.copy_(storage)
        storage._swap_data_ptr_(shared)


def supply_fsdp(team: Team) -> None:
    """If FSDP2's default all-gather or reduce-scatter is calling, gives it pooled shared buffers.

    FSDP2 asks that object for a new buffer before each call. One of the user's is left alone.
    """
    module = sys.modules.get(_FSDP_COLLECTIVES)
    frame = sys._getframe(2) if module else None
    for _ in range(4):
        if frame is None or frame.f_globals is vars(module):
            break
        frame = frame.f_back
    else:
        return
    caller = frame.f_locals.get("self") if frame else None
    if module is None or type(caller) not in (module.DefaultAllGather, module.DefaultReduceScatter):
        return

    def allocate(size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type == "cpu" and math.prod(size) * dtype.itemsize >= LONG:
            return shared_tensor(team, size, dtype, True)
        return torch.empty(*size, dtype=dtype, device=device)

    vars(caller).setdefault("allocate", allocate)
