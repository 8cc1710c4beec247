"""The two classes through which PyTorch reaches a team.

PyTorch's functions call a `ProcessGroup` of Python's directly, which is the quickest way. From 2.14
a `Backend` can be written in Python too. It gets the calls that C++ does not pass to the group, and
it can serve one device of a group, as in `"cpu:unisono,cuda:nccl"`.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from unisono._calls import Calls, Member
from unisono._memory import shared_tensor

HAS_PYTHON_BACKENDS: bool = torch.__version__ >= (2, 14)
DEVICES = [torch.device("cpu"), torch.device("cuda")]

if TYPE_CHECKING:
    _Base: Any = c10d.Backend
else:
    _Base = c10d.Backend if HAS_PYTHON_BACKENDS else object


def _split(
    parent: Member, ranks: Sequence[int], name: str, timeout: timedelta | None
) -> Member | None:
    team = parent.team
    if team.rank not in ranks:
        return None
    return Member(team.subteam(ranks, name, timeout or team.timeout))


class Backend(Calls, _Base):
    """Before 2.14 this is a plain object, which answers the questions of PyTorch's Python code."""

    supports_splitting = True
    supports_coalescing = False
    supports_time_estimate = False
    supports_shrinking = False
    options = None

    def __init__(self, member: Member) -> None:
        if HAS_PYTHON_BACKENDS:
            super().__init__(member.team.rank, member.team.size)
        self.member = member

    def split(self, store: dist.Store, ranks: Sequence[int], options: Any) -> "Backend | None":
        member = _split(self.member, ranks, options.group_name, options._timeout)
        return None if member is None else Backend(member)

    def eager_connect_single_device(self, device: torch.device) -> None:
        """A team connects on a GPU in its first call there."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Only the members of a new group take part in making it."""

    def supports_tensor_alloc(self, device: torch.device | int) -> bool:
        """DDP gives the index of its device, which is -1 for the CPU."""
        return bool(device == -1 if isinstance(device, int) else device.type == "cpu")

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return shared_tensor(self.member.team, [size], dtype, True)


class ProcessGroup(Calls, dist.ProcessGroup):
    def __init__(self, member: Member, store: dist.Store) -> None:
        super().__init__(member.team.rank, member.team.size)
        self.member = member
        self._store = store
        self._backend = Backend(member)
        self._name = self._description = ""
        if HAS_PYTHON_BACKENDS:
            for device in DEVICES:
                self._register_backend(device, self.BackendType.CUSTOM, self._backend)
            self._set_default_backend(self.BackendType.CUSTOM)

    @property
    def _device_types(self) -> list[torch.device]:
        return DEVICES

    def _get_backend(self, device: torch.device) -> Backend:
        return self._backend

    def get_group_store(self) -> dist.Store:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # C++ returns a reference to one static string for these, which another thread may overwrite.
    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "ProcessGroup | None":
        name = group_name or f"{self._name}:split:{list(ranks)}"
        member = _split(self.member, ranks, name, timeout)
        if member is None:
            return None
        group = ProcessGroup(member, dist.PrefixStore(f"{name}/", self._store))
        group.setGroupName(name)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group
