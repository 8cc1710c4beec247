"""The exceptions that calls raise."""

from collections.abc import Sequence

import torch.distributed as dist


class Error(dist.DistBackendError):
    """A call has failed. `ranks` lists the ranks that the message blames."""

    __module__ = "unisono"

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class InvalidArgumentError(Error, ValueError):
    """A call's arguments make no sense. If all ranks' calls were refused, the group goes on."""

    __module__ = "unisono"


class MismatchError(Error):
    """Two ranks have made different calls at the same place in their order."""

    __module__ = "unisono"


class PeerLostError(Error):
    """A rank has died, left or fallen silent while a call needed it."""

    __module__ = "unisono"


class TimeoutError(Error):
    """Ranks are alive, but have not made their call in time."""

    __module__ = "unisono"


class AbortedError(Error):
    """A rank has aborted the group."""

    __module__ = "unisono"
