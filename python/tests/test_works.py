"""Asynchronous calls, messages and futures."""

import gc
import threading
import weakref
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import eventually, run

import unisono


def signal_to(rank):
    dist.send(torch.zeros(1), rank, tag=99)


def await_signal(rank):
    dist.recv(torch.zeros(1), rank, tag=99)


def test_an_asynchronous_call_returns_before_its_peer_comes_and_ends_unattended():
    def body(rank):
        tensor = torch.ones(1 << 20)
        if rank == 0:
            work = dist.all_reduce(tensor, async_op=True)
            assert not work.is_completed()
            signal_to(1)
            eventually(lambda: tensor[-1] == 2)
            eventually(work.is_completed)
            assert work.is_success() and work.result()[0] is tensor
        else:
            await_signal(0)
            dist.all_reduce(tensor)

    run(body)


def test_a_dropped_work_keeps_its_tensors_until_it_ends_and_a_barrier_has_its_results():
    def body(rank):
        never = dist.irecv(torch.zeros(1), 1 - rank, tag=5)
        if rank == 1:
            await_signal(0)
        outputs, input = (
            [torch.zeros(300_000) for _ in range(2)],
            torch.full((300_000,), rank + 1.0),
        )
        dist.all_gather(outputs, input, async_op=True)
        alive = weakref.ref(input)
        del input
        gc.collect()
        if rank == 0:
            assert alive() is not None
            signal_to(1)
        dist.barrier()
        assert [it.unique().item() for it in outputs] == [1, 2] and alive() is None
        assert not never.is_completed()
        dist.barrier()

    run(body)


def test_a_barrier_that_is_waited_for_later_has_the_results_of_dropped_works(device):
    def body(rank):
        dist.all_reduce(torch.zeros(1, device=device))
        for finish in ("wait", "is_completed"):
            if rank == 1:
                await_signal(0)
            outputs = [torch.zeros(300_000, device=device) for _ in range(2)]
            input = torch.full((300_000,), rank + 1.0, device=device)
            dist.all_gather(outputs, input, async_op=True)
            barrier = dist.barrier(async_op=True)
            if rank == 0:
                signal_to(1)
            eventually(getattr(barrier, finish))
            assert [it.unique().item() for it in outputs] == [1, 2]

    run(body)


def test_a_strided_receive_is_ordered_before_the_stream_that_waits_for_it(device):
    def body(rank):
        if rank == 1:
            dist.send(torch.ones(1000, device=device), 0)
            dist.barrier()
            return
        tensor = torch.zeros(2000, device=device)[::2]
        work = dist.irecv(tensor, 1)
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            if device == "cuda":
                torch.cuda._sleep(1_000_000_000)
            dist.barrier()
        work.wait()
        assert tensor.sum() == 1000

    run(body)


def test_a_functional_collectives_result_is_waited_for_before_it_is_copied():
    """On a GPU the copy runs on the side stream, which must not be the one stream that waits."""

    class Result(torch.Tensor):
        def trigger_wait(self):
            self.fill_(1)

    def body(rank):
        output = torch.zeros(4)
        dist.all_gather_into_tensor(output, torch.zeros(2).as_subclass(Result))
        assert output.tolist() == [1] * 4

    run(body)


def test_messages_pair_by_tag_and_come_from_any_rank(device):
    def body(rank):
        if rank > 0:
            dist.send(torch.full((70_000,), rank, device=device), 0, tag=7)
            for work in [dist.isend(torch.tensor(it, device=device), 0, tag=it) for it in (1, -2)]:
                work.wait()
            return
        tensor, senders = torch.zeros(70_000, dtype=torch.int64, device=device), []
        for _ in range(2):
            senders.append(dist.recv(tensor, tag=7))
            assert tensor.unique().item() == senders[-1]
        assert sorted(senders) == [1, 2]
        works = {it: dist.irecv(tensor[it + 2], 1, tag=it) for it in (-2, 1)}
        works |= {it + 10: dist.irecv(tensor[it + 12], 2, tag=it) for it in (-2, 1)}
        assert [work.get_future().wait()[0].item() for work in works.values()] == [-2, 1, -2, 1]

    run(body, 3)


def test_a_short_message_from_any_rank_is_a_mismatch():
    def body(rank):
        if rank == 1:
            dist.send(torch.ones(1), 0)
        else:
            with pytest.raises(unisono.MismatchError, match="rank 1 sent 4 bytes.* expects 8"):
                dist.recv(torch.ones(2))

    run(body)


def test_the_timeout_of_a_receive_counts_from_its_wait():
    def body(rank):
        tensor, quick = torch.full((1,), rank), dist.new_group()
        quick.set_timeout(timedelta(milliseconds=1))
        if rank == 0:
            work = dist.irecv(tensor, 1, quick)
            threading.Event().wait(0.3)
            signal_to(1)
            eventually(work.is_completed)
            assert work.wait() and tensor == 1
        else:
            await_signal(0)
            dist.isend(tensor, 0, quick).wait(timedelta(minutes=1))
        quick.set_timeout(timedelta(minutes=1))

    run(body)


def test_a_futures_callback_may_wait_for_another_collective():
    def body(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        if rank == 1:
            await_signal(0)
        future = dist.all_reduce(torch.ones(1 << 18), async_op=True).get_future().then(again)
        if rank == 0:
            signal_to(1)
        assert future.wait().unique() == 4

    run(body)


def test_several_threads_wait_for_one_call_while_python_goes_on():
    def body(rank):
        if rank == 1:
            await_signal(0)
            return dist.all_reduce(torch.ones(2, 2))
        tensor, sums = torch.ones(2, 2).t(), []
        work = dist.all_reduce(tensor, async_op=True)
        waiters = [
            threading.Thread(target=lambda: sums.append(work.wait() and tensor.sum().item()))
            for _ in range(3)
        ]
        for waiter in waiters:
            waiter.start()
        # The peer comes only if the waiters have let go of the GIL.
        signal_to(1)
        for waiter in waiters:
            waiter.join()
        assert sums == [8] * 3

    run(body)


@pytest.mark.cuda
def test_calls_on_a_gpu_follow_the_current_stream():
    def body(rank):
        dist.all_reduce(torch.ones(1, device="cuda"))
        for is_async in (False, True):
            with torch.cuda.stream(torch.cuda.Stream()):
                tensor = torch.zeros(1 << 16, device="cuda")
                torch.cuda._sleep(50_000_000)
                tensor += rank + 1
                if work := dist.all_reduce(tensor, async_op=is_async):
                    work.wait()
                assert (tensor * 2).unique().item() == 6

        with pytest.raises(ValueError, match="captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            dist.all_reduce(tensor + 1)

        # Neither the call nor its wait blocks the host, or the peer would never be told to come.
        if rank == 1:
            await_signal(0)
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        if rank == 0:
            assert not work.is_completed()
            signal_to(1)
        assert tensor.unique().item() == 6

    run(body)
