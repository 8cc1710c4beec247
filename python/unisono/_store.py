"""Meeting through a store of PyTorch's, and a store for jobs that have none."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch.distributed as dist

from unisono import _native
from unisono._errors import TimeoutError


def _attempts(timeout: timedelta) -> Iterator[None]:
    """Paces a loop that polls a store. A store's own `wait` is deaf to Ctrl-C."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < timeout.total_seconds():
        time.sleep(min(0.1, 0.001 + waited / 10))
        yield


class StoreAllgather:
    """An allgather through a store that may hold the keys of earlier attempts, as after a restart.

    In each round rank 0 announces a random session. A rank puts its bytes under whichever session
    it sees, and takes the result that has them. So its bytes must differ from its earlier ones.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._round = 0

    def __call__(self, own: bytes) -> list[bytes]:
        store, ranks = self._store, range(self._size)
        self._round += 1
        announcement, session, missing = f"unisono/{self._round}", None, list(ranks)
        if self._rank == 0:
            store.set(announcement, f"{announcement}/{secrets.token_hex(8)}")
        for _ in _attempts(self._timeout):
            if not store.check([announcement]):
                continue
            if session != (session := store.get(announcement).decode()):
                store.set(f"{session}/{self._rank}", own.hex())
            if self._rank == 0:
                while missing and store.check([f"{session}/{missing[-1]}"]):
                    missing.pop()
                if not missing:
                    entries = [store.get(f"{session}/{rank}").decode() for rank in ranks]
                    store.set(f"{session}/all", json.dumps(entries))
            if store.check([f"{session}/all"]):
                gathered = [bytes.fromhex(it) for it in json.loads(store.get(f"{session}/all"))]
                if gathered[self._rank : self._rank + 1] == [own]:
                    return gathered
        late = [it for it in ranks if session and not store.check([f"{session}/{it}"])] or [0]
        raise TimeoutError(
            f"making the process group waited {self._timeout.total_seconds():g} s for its ranks "
            f"{late}. See what holds them up, or raise its timeout",
            late,
        )


class JobStore(dist.Store):
    """A store that rank 0 serves over the job's authenticated connections, with no port."""

    def __init__(self, store: _native.Store) -> None:
        super().__init__()
        self._store = store

    def clone(self) -> "JobStore":
        return self

    def set(self, key: str, value: str | bytes) -> None:
        self._store.swap(key, _encode(value))

    def get(self, key: str) -> bytes:
        return self._await(key, self.timeout)

    def add(self, key: str, value: int) -> int:
        old = None
        while True:
            total = int(old or 0) + value
            if old == (old := self._store.compare_and_swap(key, old, b"%d" % total)):
                return total

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        expected, desired = _encode(expected), _encode(desired)
        old = self._store.compare_and_swap(key, expected, desired)
        if old is None and not expected:
            old = self._store.compare_and_swap(key, None, desired) or expected
        if old is None:
            return expected
        return desired if old == expected else old

    def delete_key(self, key: str) -> bool:
        return self._store.swap(key, None) is not None

    def num_keys(self) -> int:
        return self._store.count()

    deleteKey, getNumKeys = delete_key, num_keys

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._store.get(key) is not None for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._await(key, timeout or self.timeout)

    def _await(self, key: str, timeout: timedelta) -> bytes:
        for _ in _attempts(timeout):
            if (value := self._store.get(key)) is not None:
                return value
        raise dist.DistStoreError(f"no rank has set {key!r} within {timeout.total_seconds():g} s")


def _encode(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
