"""A whole program, for the tests that start interpreters. Its argument says how it ends."""

import os
import sys

import torch
import torch.distributed as dist

import unisono


def main(rank=-1, init_method=None, size=-1):
    dist.init_process_group("unisono", init_method, rank=rank, world_size=size)
    tensor = unisono.empty(1 << 18).fill_(dist.get_rank() + 1)
    dist.all_reduce(tensor, group=dist.new_group())
    os.write(1, f"rank {dist.get_rank()} has {tensor.unique().item()}\n".encode())
    return tensor


def spawned(rank, file):
    main(rank, f"file://{file}", 2)
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(spawned, (sys.argv[2],), 2)
    elif sys.argv[1] == "untidy":
        tensor = main()
        dist.irecv(torch.ones(1), tag=1).get_future()
        future = dist.all_reduce(tensor, async_op=True).get_future()
        future.then(lambda it: os.write(1, f"then {it.value()[0][0]}\n".encode()))
    else:
        main(init_method=sys.argv[2])
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1), async_op=True).get_future()
            raise KeyError("the program's own")
        dist.recv(torch.ones(1), 0)
