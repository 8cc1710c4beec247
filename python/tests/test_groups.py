"""Making and destroying groups."""

import json
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import eventually, next_line, run

import unisono


def total(group=None, device="cpu"):
    tensor = torch.tensor(10 ** dist.get_rank(), device=device)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def test_subgroups_overlap_and_only_their_members_make_them(device):
    def body(rank):
        lists = [[0, 2], [1, 2], [1], [0, 1, 2]]
        for group, ranks in zip([dist.new_group(it) for it in lists], lists, strict=True):
            if rank in ranks:
                assert total(group, device) == sum(10**it for it in ranks)
                dist.destroy_process_group(group)
        assert total(dist.new_group(backend="gloo")) == total() == 111
        for _ in range(20 if rank > 0 else 0):
            group = dist.new_group([1, 2], use_local_synchronization=True)
            assert total(group) == 110
            dist.destroy_process_group(group)

    run(body, 3)


def test_ranks_that_list_a_group_differently_are_named():
    def body(rank):
        with pytest.raises(unisono.Error, match=r"rank 0 made a group of \[0, 1\] at .*rank 1 one"):
            if rank == 2:
                dist.recv(torch.ones(1), 0)
            dist.new_group(range(2 + rank))

    run(body, 3)


def test_a_group_beside_a_default_group_of_gloo_says_how_it_counts_ranks():
    def body(rank):
        group = dist.new_group([1, 2], backend="unisono")
        if rank > 0:
            assert total(group) == 110 and unisono.empty(3, group=group).shape == (3,)
            with pytest.raises(unisono.MismatchError, match=r"within the group of ranks \[1, 2\]"):
                dist.all_reduce(torch.ones(rank), group=group)
        with pytest.raises(ValueError, match="needs a group whose backend is"):
            unisono.empty(3)

    run(body, 3, "gloo")


def test_a_group_may_have_another_backend_for_one_device(tmp_path):
    def body(rank):
        def start():
            dist.init_process_group(
                "cpu:unisono,cuda:gloo", f"file://{tmp_path}/store", None, 2, rank
            )

        if torch.__version__ < (2, 14):
            with pytest.raises(ValueError, match="needs PyTorch 2.14"):
                start()
            return
        start()
        assert total() == total(dist.new_group()) == 11
        with pytest.raises(RuntimeError, match="ranks disagree"):
            dist.all_reduce(torch.ones(rank + 1))

    run(body, backend=None)


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="older versions split only on GPUs")
def test_a_group_splits():
    def body(rank):
        group = dist.split_group(split_ranks=[[0, 2], [1]])
        assert total(group) == [101, 10, 101][rank] and group.group_name

    run(body, 3)


@pytest.mark.cuda
def test_a_group_that_is_bound_to_a_gpu_makes_meshes():
    def body(_):
        mesh = dist.init_device_mesh("cuda", (2, 1))
        groups = [mesh.get_group(0), dist.new_group()]
        assert [total(it, "cuda") for it in groups] == [11, 11]
        dist.barrier()

    run(body, device_id=torch.device("cuda", 0))


def test_a_store_may_be_used_again_and_never_holds_the_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("UNISONO_SECRET", "correct horse")

    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        for _ in range(3):
            dist.init_process_group("unisono", store=store, rank=rank, world_size=2)
            assert total() == 11
            dist.destroy_process_group()

    run(body, backend=None)
    stored = (tmp_path / "store").read_bytes()
    assert b"unisono" in stored and b"horse" not in stored and b"horse".hex().encode() not in stored


def test_a_rank_that_never_comes_is_named():
    def body(_):
        with pytest.raises(unisono.TimeoutError, match=r"for its ranks \[1, 2\]") as caught:
            limit = timedelta(milliseconds=50)
            dist.init_process_group("unisono", None, limit, 3, 0, dist.HashStore())
        assert caught.value.ranks == [1, 2]

    run(body, 1, None)


def test_the_launchers_rendezvous_needs_no_store_port_and_gives_gloo_a_store():
    def body(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", UNISONO_JOB=f"test-{os.getppid()}")
        dist.init_process_group("unisono", "unisono://")
        assert dist.get_rank() == rank and total() == total(dist.new_group()) == 11
        store = dist.distributed_c10d._get_default_store()
        store.add("count", rank + 1)
        winner = store.compare_set("first", "", str(rank))
        dist.barrier()
        assert (store.add("count", 0), store.get("first")) == (3, winner)
        assert store.check(["first"]) and not store.check(["first", "absent"])
        with pytest.raises(dist.DistError, match="absent"):
            store.wait(["absent"], timedelta(milliseconds=5))
        assert total(dist.new_group(backend="gloo")) == 11

    run(body, backend=None)


def test_status_and_traces_show_the_lines_of_python(tmp_path, monkeypatch):
    monkeypatch.setenv("UNISONO_TRACE", str(tmp_path / "trace.json"))
    monkeypatch.setenv("UNISONO_JOB", job := f"test-{os.getpid()}")

    def body(rank):
        if rank == 1:
            eventually(lambda: "waits for ranks [1]" in unisono.status(job))
        status = unisono.status(job)
        line = next_line()
        dist.all_reduce(torch.ones(5))
        return line, status

    (line, _), (_, status) = run(body)
    assert status.count("job ") == 1 and "allreduce(5 × f32, Sum)" in status and line in status
    events = json.loads((tmp_path / "trace.json").read_text().rstrip(",\n") + "]")
    assert len({it["pid"] for it in events if line in json.dumps(it)}) == 2
