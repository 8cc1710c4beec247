"""The copies to and from a staging tensor that the native part leaves to PyTorch.

Inference mode lets them write to any tensor, and keeps them out of autograd's graph.
"""

import torch
from torch import Tensor


def _part(staging: Tensor, offset: int, tensor: Tensor) -> Tensor:
    return staging.narrow(0, offset, tensor.numel()).view(tensor.shape)


def pack(staging: Tensor, offset: int, tensor: Tensor) -> None:
    with torch.inference_mode():
        _part(staging, offset, tensor).copy_(tensor)


def unpack(staging: Tensor, offset: int, tensor: Tensor) -> None:
    with torch.inference_mode():
        # Other backends leave a tensor's version as it is, and so does a write through `data`.
        tensor.data.copy_(_part(staging, offset, tensor))
    if staging.is_cuda:
        staging.record_stream(torch.cuda.current_stream(staging.device))


def scale(staging: Tensor, factor: float | Tensor) -> None:
    with torch.inference_mode():
        staging.mul_(factor)
