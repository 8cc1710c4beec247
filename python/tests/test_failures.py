"""Faults are exceptions that name ranks and lines. Nothing hangs."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import LIMIT, eventually, next_line, run
from torch.nn.parallel import DistributedDataParallel

import unisono


def test_a_mismatch_names_the_ranks_of_the_job_and_their_lines():
    def body(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            return dist.barrier()
        with pytest.raises(unisono.MismatchError) as caught:
            if rank == 1:
                line = next_line()
                dist.all_reduce(torch.ones(3), group=group)
            else:
                line = next_line()
                dist.all_gather_object([None, None], "text", group)
        assert sorted(caught.value.ranks) == [1, 2]
        dist.barrier()
        return line, str(caught.value)

    lines, messages = zip(*run(body, 3)[1:], strict=True)
    for message in messages:
        assert "rank 1 called allreduce(3 × f32" in message and all(it in message for it in lines)


def test_a_call_that_only_one_rank_refuses_is_not_replaced_by_its_next():
    def body(rank):
        if rank == 0:
            with pytest.raises(unisono.InvalidArgumentError):
                dist.all_reduce(torch.ones(1, device="meta"))
        with pytest.raises(unisono.MismatchError, match="bad arguments .*test_failures.py"):
            dist.all_reduce(torch.ones(1))

    run(body)


@pytest.mark.parametrize("how", ["call", "future", "ddp", "recv", "new_group"])
def test_a_dead_rank_is_named(how):
    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        dist.barrier()
        if rank == 1:
            dist.recv(torch.ones(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.send(torch.ones(1), 1)
        calls = {
            "call": lambda: dist.all_reduce(torch.ones(1)),
            "future": lambda: dist.barrier(async_op=True).get_future().wait(),
            "ddp": loss.backward,
            "recv": lambda: dist.recv(torch.ones(1), 1),
            "new_group": dist.new_group,
        }
        kind = RuntimeError if how == "future" else unisono.PeerLostError
        with pytest.raises(kind, match=r"test_failures.py:\d+ lost rank 1"):
            calls[how]()

    run(body, killed=[1])


@pytest.mark.parametrize("how", ["group", "wait", "recv"])
def test_a_timeout_names_the_late_rank(how):
    def body(rank):
        group, short = dist.new_group(), timedelta(milliseconds=200)
        if how != "wait":
            group.set_timeout(short)
        if rank == 0 or (rank == 1 and how != "recv"):
            with pytest.raises(
                unisono.TimeoutError, match=r"\.py:\d+ .*waited .* for ranks \[2\]"
            ) as caught:
                if how == "recv":
                    dist.recv(torch.ones(1), 2, group)
                dist.barrier(group, async_op=True).wait(short if how == "wait" else None)
            assert caught.value.ranks == [2] and "raise the timeout" in str(caught.value)
        dist.barrier()

    run(body, 3)


@pytest.mark.parametrize("how", ["call", "ddp", "recv", "init"])
def test_ctrl_c_ends_a_wait_and_the_rank_can_leave(how, tmp_path):
    def body(rank):
        loss = DistributedDataParallel(torch.nn.Linear(2, 2))(torch.ones(2)).sum()
        if rank == 1:
            return eventually((tmp_path / "left").exists)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        calls = {
            "call": dist.barrier,
            "ddp": loss.backward,
            "recv": lambda: dist.recv(torch.ones(1), 1),
            "init": dist.new_group,
        }
        with pytest.raises(KeyboardInterrupt):
            try:
                calls[how]()
                time.sleep(LIMIT)
            finally:
                dist.destroy_process_group()
        (tmp_path / "left").touch()

    run(body)


def test_aborting_ends_the_calls_of_all_ranks():
    def body(rank):
        dist.barrier()
        if rank == 0:
            dist.recv(torch.ones(1), 1)
            return dist.distributed_c10d._abort_process_group()
        work = dist.barrier(async_op=True)
        dist.isend(torch.ones(1), 0)
        with pytest.raises(unisono.AbortedError, match="rank 0 aborted"):
            work.wait()
        assert isinstance(work.exception(), unisono.AbortedError)

    run(body)


def test_destroying_a_group_raises_the_failure_of_a_dropped_work():
    def body(rank):
        group = dist.group.WORLD
        dist.all_reduce(torch.ones(rank + 1), async_op=True)
        with pytest.raises(unisono.MismatchError):
            dist.destroy_process_group()
        with pytest.raises(unisono.Error, match="has been destroyed"):
            group.barrier()

    run(body)


def test_a_program_that_exits_well_finishes_its_calls_as_it_leaves():
    def body(rank):
        tensor, aside = torch.full((1 << 20,), float(rank)), dist.new_group(backend="gloo")
        if rank == 0:
            dist.barrier(aside)
            time.sleep(0.2)
            dist.recv(tensor, 1)
            assert tensor.unique() == 1
            return
        dist.isend(tensor, 0)
        dist.barrier(aside)
        try:
            sys.exit(0)
        finally:
            dist.destroy_process_group()

    run(body)


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        with pytest.raises(unisono.Error, match="forked"):
            dist.barrier()
        return index


def test_forked_workers_cannot_call_and_do_no_harm():
    def body(rank):
        shared = unisono.empty(1 << 18).fill_(1)
        for _ in range(2):
            future = dist.all_reduce(shared, async_op=True).get_future()
            loader = torch.utils.data.DataLoader(Numbers(), num_workers=1, timeout=LIMIT)
            assert [it.item() for it in loader] == [0, 1, 2, 3]
            future.wait()
        if (child := os.fork()) == 0:
            shared[:1000].zero_()
            del shared, future
            dist.destroy_process_group()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        dist.all_reduce(shared)
        assert shared.unique() == 8

    run(body)


@pytest.mark.cuda
@pytest.mark.parametrize("fault", ["mismatch", "death"])
def test_a_failure_on_a_gpu_is_raised_though_nothing_waits_for_it(fault):
    def body(rank):
        dist.all_reduce(torch.ones(1, device="cuda"))
        torch.cuda.synchronize()
        dist.barrier()
        if fault == "death" and rank == 1:
            dist.recv(torch.ones(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        tensor = torch.ones(rank + 1, device="cuda")
        kind = unisono.MismatchError if fault == "mismatch" else unisono.PeerLostError
        with pytest.raises(kind, match="test_failures.py"):
            dist.all_reduce(tensor)
            if fault == "death":
                dist.isend(torch.ones(1), 1)
            torch.cuda.synchronize()
            eventually(lambda: False)

    run(body, killed=[1] if fault == "death" else [])
