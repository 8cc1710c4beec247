"""PyTorch's handles on a call: `Work`, and the futures that it gives."""

import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from unisono._errors import Error
from unisono._frames import never_compiled
from unisono._native import Handle


def _future_of(outputs: list[Tensor]) -> Future:
    return Future(devices=list({tensor.device for tensor in outputs if tensor.is_cuda}))


class Completer:
    """The threads that wait for a group's calls, complete their futures and run the callbacks.

    Collectives end in order, so one thread serves them all. A message gets a thread of its own.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._in_order = threading.Thread(target=self._serve, name="unisono", daemon=True)
        self._others: set[threading.Thread] = set()
        self._starting = threading.Lock()

    def is_current(self) -> bool:
        return threading.current_thread() is self._in_order

    def run(self, task: Callable[[], None], is_in_order: bool) -> None:
        with self._starting:
            if is_in_order:
                self._tasks.put(task)
                thread = self._in_order
            else:
                thread = threading.Thread(target=task, name="unisono", daemon=True)
                self._others = {thread, *filter(threading.Thread.is_alive, self._others)}
            if thread.ident is None:
                thread.start()

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # It holds tensors.

    def stop(self) -> None:
        """Waits for the tasks. Their calls must have ended."""
        self._tasks.put(None)
        for thread in (self._in_order, *self._others):
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()


@never_compiled
class BaseWork(dist.Work):
    """The methods that follow from `wait` and `is_completed`."""

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def exception(self) -> Error | None:
        try:
            if self.is_completed():
                self.wait()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None


@never_compiled
class Finished(BaseWork):
    """A call that has its result already."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Future:
        future = _future_of(self._outputs)
        future.set_result(self._outputs)
        return future


@never_compiled
class Work(BaseWork):
    """A call that may still be running."""

    def __init__(self, handle: Handle, completer: Completer) -> None:
        super().__init__()
        self._handle = handle
        self._completer = completer
        self._future: Future | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """For a collective on a GPU only the current stream waits, unless there is a timeout."""
        handle = self._handle
        limit = timeout if timeout and timeout.days >= 0 else None
        if handle.scope is None or limit:
            handle.wait(limit)
        if handle.scope is not None:
            handle.scope.join()
            handle.release()
        return True

    def is_completed(self) -> bool:
        scope = self._handle.scope
        return self._handle.poll() and (scope is None or scope.has_run())

    def result(self) -> list[Tensor]:
        self.wait()
        return self._handle.outputs

    def source_rank(self) -> int:
        source = self._handle.source
        if source is None:
            raise Error("only a receive has a source rank, and only once it has ended")
        return source

    _source_rank = source_rank

    def get_future(self) -> Future:
        if self._future is None:
            scope = self._handle.scope
            self._future = scope.future(self._handle.outputs) if scope else self._start_future()
        return self._future

    def _start_future(self, then: Callable[[], None] = lambda: None) -> Future:
        handle = self._handle
        inner = _future_of(handle.outputs)
        # DDP crashes on a future that was given an exception, but not on one whose callback raised.
        outer = inner.then(lambda it: it.wait())

        def complete() -> None:
            try:
                handle.wait()
            except Exception as error:  # noqa: BLE001  Any error must end the future.
                inner.set_exception(error)
            else:
                inner.set_result(handle.outputs)
            then()

        # A callback that waits for a future of its own blocks the thread that would complete it.
        if handle.has_ended() or (self._completer.is_current() and not handle.is_message):
            complete()
        else:
            self._completer.run(complete, is_in_order=not handle.is_message)
        return outer


@never_compiled
class BucketWork(Work):
    """The allreduce of one of DDP's buckets on the CPU.

    DDP waits for its futures in C++, which is deaf to Ctrl-C and keeps only an error's text. So the
    backward pass waits in Python first.
    """

    def get_future(self) -> Future:
        done = threading.Event()

        def wait() -> None:
            done.wait()
            self.wait()

        if self._future is None:
            self._future = self._start_future(done.set)
            torch.autograd.Variable._execution_engine.queue_callback(wait)
        return self._future


@never_compiled
class Works(BaseWork):
    """The calls that were made between `_start_coalescing` and `_end_coalescing`."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def result(self) -> list[Tensor]:
        return [tensor for work in self._works for tensor in work.result()]

    def get_future(self) -> Future:
        futures = torch.futures.collect_all([work.get_future() for work in self._works])
        return futures.then(lambda _: self.result())
