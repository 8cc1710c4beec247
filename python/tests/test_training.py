"""PyTorch's ways to train give Gloo's results, and their buffers are in shared memory."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import run
from torch import nn
from torch.distributed import checkpoint, pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import unisono


def is_shared(tensor):
    """Whether the tensor lies in the rank's shared segment."""
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:unisono" in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


def model(device, seed=0):
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(128, 640), nn.Tanh(), nn.Linear(640, 128)) for _ in range(2)]
    return nn.Sequential(*blocks).to(device)


def batch(device, seed):
    return torch.randn(8, 128, generator=torch.Generator().manual_seed(seed)).to(device)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def train(net, device, seed, steps=3):
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    for step in range(steps):
        optimizer.zero_grad()
        net(batch(device, 10 * seed + step)).square().mean().backward()
        optimizer.step()
    return [whole(it) for it in net.parameters()]


def ddp(rank, device, _):
    results = []
    for options in [
        {"bucket_cap_mb": 0.3, "gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ]:
        net = DistributedDataParallel(model(device, rank), **options)
        results += train(net, device, rank)
    return results


def ddp_hooks(rank, device, _):
    # PowerSGD synchronises a GPU wherever one is available, and then fails on CPU tensors.
    torch.cuda.is_available = lambda: device == "cuda"
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
    results = []
    for hook in [(None, default_hooks.allreduce_hook), (state, powerSGD_hook.powerSGD_hook)]:
        net = DistributedDataParallel(model(device))
        net.register_comm_hook(*hook)
        results += train(net, device, rank)
    return results


def sharded(device, shape):
    net = model(device)
    mesh = dist.init_device_mesh(device, shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    for block in [*net, net]:
        fully_shard(block, mesh=mesh)
    return net


def fsdp2(rank, device, _):
    return [it for shape in [(2,), (2, 1)] for it in train(sharded(device, shape), device, rank)]


def dtensor(_, device, __):
    mesh, net = dist.init_device_mesh(device, (2,)), model(device)
    for block in net:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    uneven = distribute_tensor(batch(device, 0)[:5, :7], mesh, [Shard(0)])
    moved = [uneven.redistribute(mesh, [it]).to_local().cpu() for it in (Shard(1), Replicate())]
    return [*train(net, device, 0), *moved, whole(uneven.sum(0))]


def compiled(rank, device, _, backend="aot_eager"):
    group = dist.group.WORLD

    def step(input):
        gathered = functional.all_gather_tensor(input.sin(), 0, group)
        scattered = functional.reduce_scatter_tensor(gathered * 2, "sum", 0, group)
        exchanged = functional.all_to_all_single(scattered + input, None, None, group)
        return functional.all_reduce(exchanged.cos(), "max", group) + 1

    input, operators = batch(device, rank), torch.ops._c10d_functional
    gathered = input.new_zeros(16, 128)
    operators.all_gather_into_tensor_out(input, 2, group.group_name, out=gathered)
    return [
        torch.compile(step, backend=backend)(input).cpu(),
        operators.wait_tensor(gathered).cpu(),
    ]


def pipeline(rank, device, _):
    block = model(device)[rank]
    stage = pipelining.PipelineStage(block, rank, 2, torch.device(device))
    schedule = pipelining.Schedule1F1B(stage, 4, nn.functional.mse_loss)
    if rank == 0:
        schedule.step(batch(device, 0))
    else:
        schedule.step(target=batch(device, 1))
    return [it.grad.cpu() for it in block.parameters()]


def checkpoints(rank, device, folder):
    net, restored = sharded(device, (2,)), model(device, 1).state_dict()
    trained = train(net, device, rank, 1)
    checkpoint.save(net.state_dict(), checkpoint_id=folder / "blocking")
    checkpoint.async_save(net.state_dict(), checkpoint_id=folder / "async").result()
    for name in ("blocking", "async"):
        checkpoint.load(restored, checkpoint_id=folder / name)
        torch.testing.assert_close([it.cpu() for it in restored.values()], trained, rtol=0, atol=0)
    return trained


@pytest.mark.parametrize("way", [ddp, ddp_hooks, fsdp2, dtensor, compiled, pipeline, checkpoints])
def test_the_results_are_gloos(way, device, tmp_path):
    ours = run(lambda rank: way(rank, device, tmp_path / "ours"))
    # Gloo lacks several of these calls on a GPU.
    gloos = run(lambda rank: way(rank, "cpu", tmp_path / "gloos"), backend="gloo")
    tolerance = {} if device == "cpu" else {"rtol": 1e-3, "atol": 1e-3}
    torch.testing.assert_close(ours, gloos, **tolerance)


def test_a_graph_break_compiles_nothing_of_the_backend():
    def step(tensor):
        tensor = tensor + 1
        dist.all_reduce(tensor, async_op=True).wait()
        dist.barrier()
        return tensor * 2

    def body(_):
        files = set()
        torch._dynamo.convert_frame.register_bytecode_hook(lambda it, _: files.add(it.co_filename))
        assert torch.compile(step, backend="eager")(torch.ones(2, 2).t()).unique() == 8
        assert __file__ in files and not any("/unisono/_" in it for it in files)

    run(body)


def test_the_profiler_shows_the_calls():
    def body(_):
        with torch.profiler.profile() as profile:
            dist.all_reduce(torch.ones(1))
        assert "unisono:allreduce" in [it.name for it in profile.events()]

    run(body)


@pytest.mark.slow
def test_inductors_results_are_gloos():
    ours = run(lambda rank: compiled(rank, "cpu", None, "inductor"))
    torch.testing.assert_close(ours, run(lambda rank: compiled(rank, "cpu", None), backend="gloo"))


@pytest.mark.skipif(torch.__version__ < (2, 12), reason="a storage cannot be given other memory")
def test_ddps_buckets_are_in_shared_memory():
    def body(rank):
        net = DistributedDataParallel(model("cpu"), gradient_as_bucket_view=True)
        train(net, "cpu", rank)
        assert is_shared(net.module[1][2].weight.grad)

    run(body)


def test_fsdps_buffers_are_in_shared_memory_and_are_used_again():
    def body(rank):
        net, group, seen = sharded("cpu", (2,)), dist.group.WORLD, []
        train(net, "cpu", rank, 2)
        for name in ("_allgather_base", "all_gather_single"):
            original = getattr(group, name)
            setattr(
                group, name, lambda *it, call=original: seen.append(it[0].data_ptr()) or call(*it)
            )
        train(net, "cpu", rank, 5)
        assert is_shared(net[0][0].weight.grad.to_local())
        assert len(seen) >= 15 and len(set(seen)) <= 3

    run(body)


def test_the_pool_keeps_at_most_twice_what_has_been_in_use():
    def body(_):
        backend, cpu = dist.group.WORLD._get_backend(torch.device("cpu")), torch.device("cpu")
        for pages in range(1000, 1040):
            backend.allocate_tensor(pages << 12, dtype=torch.uint8, device=cpu).fill_(1)
        with open("/proc/self/status") as status:
            kibibytes = next(int(it.split()[1]) for it in status if it.startswith("RssShmem"))
        assert 8000 < kibibytes < 12_000

    run(body, 1)


def test_empty_gives_an_ordinary_tensor_in_shared_memory_that_outlives_its_group():
    def body(_):
        tensor = unisono.empty(3, 5, dtype=torch.bfloat16, requires_grad=True)
        assert is_shared(tensor) and tensor.shape == (3, 5) and tensor.dtype == torch.bfloat16
        assert unisono.empty((2, 0)).shape == (2, 0) and unisono.empty(()).shape == ()
        with pytest.raises(RuntimeError, match="not resizable"):
            unisono.empty(4).resize_(5000)
        with pytest.raises(unisono.Error, match="more memory than this machine has"):
            unisono.empty(1 << 50)
        dist.destroy_process_group()
        (tensor + 1).sum().backward()
        assert tensor.grad.sum() == 15 and tensor.detach().fill_(2).sum() == 30
        with pytest.raises(ValueError, match="init_process_group"):
            unisono.empty(1)

    run(body)
