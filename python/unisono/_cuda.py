"""Ordering calls on CUDA tensors with PyTorch's streams."""

import torch
from torch import Tensor
from torch.cuda import Event, Stream
from torch.futures import Future

from unisono._errors import InvalidArgumentError


def side_stream(device: int) -> Stream:
    """A stream for a group's asynchronous collectives."""
    return Stream(device, priority=-1)


def record_event(device: int) -> Event:
    return torch.cuda.current_stream(device).record_event()


def follow(event: Event) -> None:
    """Makes the current stream of the event's device wait for it."""
    torch.cuda.current_stream(event.device).wait_event(event)


class StreamScope:
    """Makes a call's device and stream current until `close`.

    The stream is the current one. Given a side stream, it is that one, behind the current one.
    """

    def __init__(self, device: int, side: Stream | None) -> None:
        # Nothing would report the failure of a replay, whose results would then be wrong.
        if torch.cuda.is_current_stream_capturing():
            raise InvalidArgumentError("a call cannot be captured into a CUDA graph")
        self._outer_device = torch.cuda.current_device()
        self._outer = torch.cuda.current_stream(device)
        self._stream = self._outer if side is None else side
        self._end = None if side is None else torch.cuda.Event()
        if side is not None:
            side.wait_stream(self._outer)
        torch.cuda.set_stream(self._stream)
        self.handle: int = self._stream.cuda_stream

    def close(self) -> None:
        if self._end is not None:
            self._end.record(self._stream)
        torch.cuda.set_stream(self._outer)
        torch.cuda.set_device(self._outer_device)

    def join(self) -> None:
        """Makes the current stream wait for the call, and not the host."""
        torch.cuda.current_stream(self._stream.device).wait_event(self._end)

    def has_run(self) -> bool:
        return self._end is None or bool(self._end.query())

    def future(self, outputs: list[Tensor]) -> Future:
        """A future that is complete at once, and makes the streams of its users wait."""
        future = Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(outputs)
        return future
