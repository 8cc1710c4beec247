"""A backend for `torch.distributed`: after `import unisono`, `init_process_group("unisono")`."""

from unisono._connect import empty, register
from unisono._errors import (
    AbortedError,
    Error,
    InvalidArgumentError,
    MismatchError,
    PeerLostError,
    TimeoutError,
)
from unisono._native import status

__all__ = [
    "AbortedError",
    "Error",
    "InvalidArgumentError",
    "MismatchError",
    "PeerLostError",
    "TimeoutError",
    "empty",
    "status",
]

register()
