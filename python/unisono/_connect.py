"""Registering the backend, and making its groups."""

import atexit
import functools
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, ClassVar
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from unisono import _native
from unisono._calls import Member
from unisono._errors import Error, InvalidArgumentError
from unisono._group import HAS_PYTHON_BACKENDS, Backend, ProcessGroup
from unisono._memory import shared_tensor
from unisono._store import JobStore, StoreAllgather


class _Job:
    """What this process knows of the job that `init_process_group` has last joined."""

    # A team of all ranks. The teams of other groups are made from it, and share its connections.
    world: Member | None = None
    # Under `unisono://`, the store and the team that carries it. C++ does not keep a store alive.
    launched: Member | None = None
    store: JobStore | None = None
    # C++ does not keep these alive either.
    backends: ClassVar[list[Backend]] = []


@functools.cache
def register() -> None:
    dist.Backend.register_backend("unisono", _create, extended_api=True, devices=["cpu", "cuda"])
    dist.register_rendezvous_handler("unisono", _rendezvous)
    atexit.register(_close_all)
    os.register_at_fork(after_in_child=_forget_parent)


def _create(options: Any, _: Any) -> ProcessGroup | Backend:
    # PyTorch does not tell a backend whether the group has others, so this looks at its caller.
    config = sys._getframe(1).f_locals.get("backend_config")
    is_mixed = config is not None and set(config.get_device_backend_map().values()) != {"unisono"}
    if is_mixed and not HAS_PYTHON_BACKENDS:
        raise InvalidArgumentError(f'"{config}" needs PyTorch 2.14. "unisono" serves both devices')
    member = _join(options)
    if is_mixed:
        _Job.backends = [it for it in _Job.backends if it.member in Member.open] + [Backend(member)]
        return _Job.backends[-1]
    if not HAS_PYTHON_BACKENDS:
        _route_all_gather_out()
    return ProcessGroup(member, options.store)


def _join(options: Any) -> Member:
    ranks, timeout = list(options.global_ranks_in_group), options.timeout
    is_launched = options.store._underlying_non_prefix_store is _Job.store
    parent = _Job.launched if is_launched else _Job.world if ranks else None
    if parent is None or parent not in Member.open:
        member = _meet(options.store, options.group_rank, options.group_size, ranks, timeout)
    elif ranks:
        member = Member(parent.team.subteam(ranks, options.group_id, timeout))
    else:
        member = parent
    if not ranks:
        _Job.world = member
    return member


def _meet(store: dist.Store, rank: int, size: int, ranks: list[int], timeout: timedelta) -> Member:
    allgather = StoreAllgather(store, rank, size, timeout)
    program = os.path.basename(sys.argv[0] if sys.argv else "")
    name = allgather(f"{program}-{secrets.token_hex(4)}".encode(errors="replace"))[0].decode()
    is_renumbered = ranks != list(range(len(ranks)))
    note = f". These ranks count within the group of ranks {ranks}" if is_renumbered else ""
    member = Member(_native.connect_through((rank, size), name, allgather, timeout, note))
    # The rank that serves the store must not end before the others have read it.
    if handle := member.team.barrier(((), {})):
        handle.wait()
    return member


def _rendezvous(url: str, timeout: timedelta = timedelta(minutes=30), **_: Any) -> Iterator[Any]:
    query = {name: int(values[0]) for name, values in parse_qs(urlparse(url).query).items()}
    given = query.get("rank", -1), query.get("world_size", -1)
    if _Job.launched is not None:
        _Job.launched.close()
    team = _native.connect(given if min(given) >= 0 else None, timeout)
    _Job.launched = Member(team)
    if any(
        it not in (-1, actual) for it, actual in zip(given, (team.rank, team.size), strict=True)
    ):
        raise InvalidArgumentError(
            f"the launcher has started rank {team.rank} of {team.size}, but the program says "
            f"{url.partition('?')[2]}. Leave `rank` and `world_size` out"
        )
    _Job.store = JobStore(team.store())
    yield _Job.store, team.rank, team.size


@functools.cache
def _route_all_gather_out() -> torch.library.Library:
    """Before 2.14 this operator, which Inductor emits, never reaches a group of Python's.

    The replacement does what the original does, so it suits the groups of other backends too.
    """

    def all_gather(input: Tensor, size: int, group: Any, *, out: Tensor) -> Tensor:
        group = c10d._resolve_process_group(group) if isinstance(group, str) else group
        c10d._register_work(out, group._allgather_base(out, input.contiguous()))
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", all_gather, device)
    return library


def _close_all() -> None:
    failures = []
    for member in Member.open[::-1]:
        try:
            # Python sets this for an exception that has ended the program.
            member.close(is_failing=hasattr(sys, "last_value"))
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]


def _forget_parent() -> None:
    _native.note_fork()
    Member.open.clear()


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """A CPU tensor that the other ranks of this host read where it lies, which saves a copy.

    It takes whole pages and is slow to make, so keep it and use it again. It cannot be resized,
    and a forked child may see its later changes. `group` is needed only if the default group has
    another backend.
    """
    shape = torch.empty(*size, device="meta").shape
    if not dist.is_initialized():
        raise InvalidArgumentError("unisono.empty needs a group. Call init_process_group first")
    backend = (group or dist.group.WORLD)._get_backend(torch.device("cpu"))
    if not isinstance(backend, Backend):
        raise InvalidArgumentError('unisono.empty needs a group whose backend is "unisono"')
    tensor = shared_tensor(backend.member.team, shape, dtype or torch.get_default_dtype(), False)
    return tensor.requires_grad_(requires_grad)
