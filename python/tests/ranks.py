"""Running a function as the ranks of a job. They are forked, as importing PyTorch takes seconds."""

import atexit
import faulthandler
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

LIMIT = int(os.environ.get("TEST_LIMIT", "300"))


def run(body, size=2, backend="unisono", timeout=LIMIT, killed=(), **options):
    """Calls `body(rank)` on each rank, in a group if there is a `backend`. Returns the results."""

    def main(rank, folder):
        atexit._clear()
        # With `UNISONO_GPU=nccl`, this makes NCCL accept ranks that share a GPU.
        os.environ["NCCL_HOSTID"] = f"host{rank}"
        faulthandler.dump_traceback_later(LIMIT - 1, file=sys.__stderr__)
        if backend:
            limit = timedelta(seconds=timeout)
            dist.init_process_group(backend, f"file://{folder}/store", limit, size, rank, **options)
        (folder / str(rank)).write_bytes(pickle.dumps(body(rank)))
        if dist.is_initialized():
            dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as name:
        folder, context = Path(name), multiprocessing.get_context("fork")
        ranks = [context.Process(target=main, args=(rank, folder)) for rank in range(size)]
        expected = [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]
        try:
            for rank in ranks:
                rank.start()
            end = time.monotonic() + LIMIT
            while (running := [it.sentinel for it in ranks if it.is_alive()]) and (
                time.monotonic() < end
                and all(it.exitcode in (None, ok) for it, ok in zip(ranks, expected, strict=True))
            ):
                multiprocessing.connection.wait(running, 1)
            assert [it.exitcode for it in ranks] == expected
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        results = [folder / str(rank) for rank in range(size)]
        return [pickle.loads(it.read_bytes()) if it.exists() else None for it in results]


def next_line():
    """How messages name the line after the caller's."""
    caller = sys._getframe(1)
    return f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno + 1}"


def eventually(condition):
    end = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.002)
