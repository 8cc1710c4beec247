"""Times PyTorch's DDP with Gloo on the gradients that gradients.rs averages.

    GLOO_SOCKET_IFNAME=lo python benches/gradients_ddp.py

DDP averages during `backward`, so a figure is the time of that with averaging, less the time without.
"""

import contextlib
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANKS = 8
ROUNDS = 5
WIDTH = 768


class Model(torch.nn.Module):
    """The parameters of distilgpt2, with a backward pass that does little but deliver gradients."""

    def __init__(self) -> None:
        super().__init__()
        norm = [[WIDTH], [WIDTH]]

        def linear(inputs: int, outputs: int) -> list[list[int]]:
            return [[inputs * WIDTH, outputs * WIDTH], [outputs * WIDTH]]

        layer = norm + linear(1, 3) + linear(1, 1) + norm + linear(1, 4) + linear(4, 1)
        shapes = [[50257, WIDTH], [1024, WIDTH]] + 6 * layer + norm
        self.weights = torch.nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, factor: float) -> torch.Tensor:
        return torch.stack([weight.sum() for weight in self.weights]).sum() * factor


def backward_time(model: DistributedDataParallel, averages: bool) -> float:
    """The slowest rank's seconds, as the median of several rounds after two for warming up."""
    times: list[float] = []
    for _ in range(2 + ROUNDS):
        model.zero_grad(set_to_none=False)
        with contextlib.nullcontext() if averages else model.no_sync():
            loss = model(dist.get_rank() + 1.0)
            dist.barrier()
            start = time.perf_counter()
            loss.backward()
            seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        times.append(seconds.item())
    return statistics.median(times[2:])


def take_part(rank: int, folder: str) -> None:
    torch.set_num_threads(1)  # As torchrun does.
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    for in_place in [False, True]:
        model = DistributedDataParallel(Model(), gradient_as_bucket_view=in_place)
        both = backward_time(model, averages=True)
        assert all((it.grad == (RANKS + 1) / 2).all() for it in model.parameters())
        alone = backward_time(model, averages=False)
        if rank == 0:
            report = f"{1e3 * (both - alone):.1f} ms ({1e3 * both:.1f} less {1e3 * alone:.1f})"
            print(f"DDP {torch.__version__}, gradient_as_bucket_view={in_place}: {report}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(take_part, (folder,), RANKS, start_method="fork")
