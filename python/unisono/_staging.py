"""The copies to and from a staging tensor that the native part leaves to PyTorch.

Inference mode lets them write to any tensor, and keeps them out of autograd's graph.
"""

import torch
from torch import Tensor


def _part(staging: Tensor, offset: int, tensor: Tensor) -> Tensor:
    return staging.narrow(0, offset, tensor.numel()).view(tensor.shape)


def _keep(tensor: Tensor) -> None:
    """Keeps the allocator from reusing a CUDA tensor before the current stream has used it."""
    if type(tensor) is Tensor and tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def pack(staging: Tensor, offset: int, tensor: Tensor) -> None:
    with torch.inference_mode():
        _part(staging, offset, tensor).copy_(tensor)


def unpack(staging: Tensor, offset: int, tensor: Tensor) -> None:
    with torch.inference_mode():
        # Other backends leave a tensor's version as it is, and so does a write through `data`.
        tensor.data.copy_(_part(staging, offset, tensor))
    _keep(staging)
    _keep(tensor.data)


def scale(staging: Tensor, factor: float | Tensor) -> None:
    with torch.inference_mode():
        staging.mul_(factor)
    if isinstance(factor, Tensor):
        _keep(factor)
