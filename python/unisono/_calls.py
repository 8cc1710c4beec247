"""The methods that PyTorch calls on a process group and on a backend alike."""

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from unisono import _memory, _sparse
from unisono._frames import never_compiled
from unisono._native import Handle, Team
from unisono._work import BaseWork, BucketWork, Completer, Finished, Work, Works

# What a synchronous call returns. Older versions of PyTorch do not take `None` for that.
_DONE = Finished([])


class Member:
    """One rank's part in a group: its team, and what completes the team's futures."""

    # The members that have not been closed, oldest first.
    open: ClassVar[list["Member"]] = []

    def __init__(self, team: Team) -> None:
        self.team = team
        self.completer = Completer()
        # The calls since `_start_coalescing`.
        self.batch: list[Work] | None = None
        Member.open.append(self)

    def start(
        self, method: Callable[..., Handle | None], *arguments: Any, kind: type[Work] = Work
    ) -> BaseWork:
        """Calls a method of the team."""
        if profiler._is_profiler_enabled:
            with profiler.record_function(f"unisono:{method.__name__}"):
                handle = method(self.team, *arguments)
        else:
            handle = method(self.team, *arguments)
        if handle is None:
            return _DONE
        work = kind(handle, self.completer)
        if self.batch is not None:
            self.batch.append(work)
        # This lets a compiled graph wait for a call that eager code has made.
        if c10d._allow_inflight_collective_as_graph_input():
            for tensor in handle.outputs:
                c10d._register_work(tensor, work)
        return work

    def close(self, is_failing: bool = False) -> None:
        """Leaves the team. A program that is failing does not wait for its unfinished calls."""
        if self in Member.open:
            Member.open.remove(self)
            try:
                self.team.close(is_failing or _is_failure(sys.exc_info()[1]))
            finally:
                self.completer.stop()


def _is_failure(exception: BaseException | None) -> bool:
    """`sys.exit(0)` ends a program by an exception too, but the peers still expect its calls."""
    return exception is not None and not (isinstance(exception, SystemExit) and not exception.code)


def _forward(method: Callable[[Team, Any], Handle | None]) -> Callable[..., BaseWork]:
    def forward(self: "Calls", *listed: Any, **named: Any) -> BaseWork:
        return self.member.start(method, (listed, named))

    return forward


def _forward_for_fsdp(method: Callable[[Team, Any], Handle | None]) -> Callable[..., BaseWork]:
    def forward(self: "Calls", output: Tensor, input: Tensor, *rest: Any, **named: Any) -> BaseWork:
        work = self.member.start(method, ((output, input, *rest), named))
        if output.nbytes + input.nbytes >= _memory.LONG and output.is_cpu:
            _memory.supply_fsdp(self.member.team)
        return work

    return forward


@never_compiled
class Calls:
    """PyTorch 2.13 renamed several of these, so they have their old names and their new ones."""

    member: Member

    barrier = _forward(Team.barrier)
    broadcast = _forward(Team.broadcast)
    reduce = _forward(Team.reduce)
    allreduce_coalesced = _forward(Team.allreduce_coalesced)
    allgather = _forward(Team.allgather)
    allgather_coalesced = _forward(Team.allgather_coalesced)
    all_gather_single = _allgather_base = _forward_for_fsdp(Team.allgather_single)
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _forward(Team.allgather_single)
    reduce_scatter = _forward(Team.reduce_scatter)
    reduce_scatter_single = _reduce_scatter_base = _forward_for_fsdp(Team.reduce_scatter_single)
    reduce_scatter_single_coalesced = _forward(Team.reduce_scatter_single)
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather = gather_single = gather_into_tensor = _forward(Team.gather)
    scatter = _forward(Team.scatter)
    alltoall = _forward(Team.alltoall)
    all_to_all_single = alltoall_base = _forward(Team.alltoall_single)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> BaseWork:
        return self.member.start(Team.send, tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> BaseWork:
        return self.member.start(Team.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> BaseWork:
        return self.member.start(Team.recv_any, tensors, tag)

    def allreduce(self, tensors: Any = None, *rest: Any, **named: Any) -> BaseWork:
        team, kind = self.member.team, Work
        tensor: Any = tensors[0] if type(tensors) is list and len(tensors) == 1 else tensors
        if getattr(tensor, "is_sparse", False):
            _sparse.allreduce(team, tensor, [*rest, *named.values()])
            return Finished([tensor])
        if torch._C._current_graph_task_id() >= 0 and _memory.is_called_by_autograd():
            kind = BucketWork if tensor.is_cpu else Work
            if tensor.is_cpu and tensor.nbytes >= _memory.LONG and team.size > 1:
                _memory.move_bucket(team, tensor)
        return self.member.start(Team.allreduce, ((tensors, *rest), named), kind=kind)

    allreduce_sparse = allreduce

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that are late. A backend gets options for `timeout`."""
        self.barrier(timeout).wait()

    def start_coalescing(self, device: torch.device | None = None) -> None:
        self.member.batch = []

    def end_coalescing(self, device: torch.device | None = None) -> BaseWork:
        works, self.member.batch = self.member.batch, None
        return Works(works or [])

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    def getBackendName(self) -> str:
        return "unisono"

    name = _get_backend_name = getBackendName

    def set_timeout(self, timeout: timedelta) -> None:
        self.member.team.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count their collectives from 0, so there is nothing to agree on."""

    def _get_sequence_number_for_group(self) -> int:
        return self.member.team.collectives

    def abort(self) -> None:
        self.member.team.abort("its program has aborted the process group")
        self.member.close(is_failing=True)

    def shutdown(self) -> None:
        self.member.close()
