"""Times PyTorch's distributed checkpoint on the loads that meshes.rs makes.

GLOO_SOCKET_IFNAME=lo python benches/meshes_dcp.py RANKS
"""

import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, full

ROUNDS = 5
WIDTH = 576
BLOCK = (
    2 * [[WIDTH]]
    + [[rows, WIDTH] for rows in [WIDTH, 192, 192, WIDTH, 1536, 1536]]
    + [[WIDTH, 1536]]
)
SHAPES = [[49152, WIDTH], [WIDTH]] + 30 * BLOCK


def make_state(shards: int, dimension: int, value: float) -> dict[str, DTensor]:
    """SmolLM2-135M's tensors, with each matrix divided into `shards` along `dimension`."""
    mesh = init_device_mesh("cpu", (dist.get_world_size() // shards, shards))
    return {
        str(number): full(
            shape,
            value,
            dtype=torch.float32,
            device_mesh=mesh,
            placements=[Replicate(), Shard(min(dimension, len(shape) - 1))],
        )
        for number, shape in enumerate(SHAPES)
    }


def load_time(state: dict[str, DTensor], folder: str) -> float:
    """The slowest rank's seconds, as the median of several rounds after one for warming up."""
    times: list[float] = []
    for _ in range(1 + ROUNDS):
        dist.barrier()
        start = time.perf_counter()
        load(state, checkpoint_id=folder)
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        times.append(seconds.item())
    assert all((it.to_local() == 1.0).all() for it in state.values())
    return statistics.median(times[1:])


def take_part(rank: int, size: int, folder: str) -> None:
    torch.set_num_threads(1)  # As torchrun does.
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    save(make_state(size, 0, 1.0), checkpoint_id=f"{folder}/checkpoint")
    for shards, dimension in [(size // 2, 0), (size, 1), (1, 0)]:
        seconds = load_time(make_state(shards, dimension, 2.0), f"{folder}/checkpoint")
        if rank == 0:
            work = f"loading it as {shards} shards of dimension {dimension}"
            print(f"PyTorch {torch.__version__}, {size} ranks, {work}: {1e3 * seconds:.1f}ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            take_part, (ranks, folder), ranks, start_method="fork"
        )
