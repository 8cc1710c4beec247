"""Every collective against a model, on random types, shapes, layouts and operators."""

import functools
import math
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from ranks import run
from torch._C._distributed_c10d import AllreduceOptions, _make_nccl_premul_sum
from torch.distributed import ReduceOp

import unisono

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
NARROW = [torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex64, torch.complex128]
MOVED = [*FLOATS, *NARROW, *INTEGERS, *UNSIGNED, *COMPLEX, torch.bool, torch.float8_e4m3fnuz]
FOLDS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
REDUCED = [
    *((it, op) for it in FLOATS + NARROW for op in ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]),
    *((it, "PREMUL_SUM") for it in FLOATS),
    *((it, op) for it in INTEGERS + UNSIGNED for op in FOLDS if op != "PREMUL_SUM"),
    *((it, op) for it in COMPLEX for op in ["SUM", "AVG"]),
    *((torch.bool, op) for op in FOLDS if op not in ("AVG", "PREMUL_SUM")),
]
SHAPES = [(), (0,), (1,), (5,), (3, 0, 2), (4, 3), (2, 3, 4, 5), (2, 8, 32, 65)]


class Case:
    """One random call. All ranks draw the same, but for the layouts of their own tensors."""

    def __init__(self, seed, device, reduced):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.seed, self.device = seed, device
        self.shared, self.own = random.Random(seed), random.Random(seed * 100 + self.rank)
        self.dtype, self.operator = self.shared.choice(reduced)
        self.shape, self.root = self.shared.choice(SHAPES), self.shared.randrange(self.size)
        self.ranks = range(self.size)

    def moving(self):
        self.dtype = self.shared.choice(MOVED if self.device == "cpu" else MOVED[::4])

    def value(self, *key, shape=None):
        """Small whole numbers, which every type holds exactly."""
        generator = torch.Generator().manual_seed(hash((self.seed, *key)) % 2**32)
        shape = self.shape if shape is None else shape
        parts = torch.randint(0, 4, (2, *shape), generator=generator)
        return (parts[0] + 1j * parts[1] if self.dtype.is_complex else parts[0]).to(self.dtype)

    def laid_out(self, value):
        """A copy of `value` on the device, in a layout of this rank's choice."""
        layout, new = self.own.randrange(6), functools.partial(value.new_empty, device=self.device)
        if layout == 0:
            tensor = new((*value.shape, 2))[..., 1]
        elif layout == 1 and value.dim() == 4:
            tensor = torch.empty_like(value, device=self.device, memory_format=torch.channels_last)
        elif layout == 1 and value.dim() > 1:
            tensor = new(value.shape[::-1]).permute(*reversed(range(value.dim())))
        elif layout == 2 and self.device == "cpu":
            tensor = unisono.empty(value.shape, dtype=value.dtype)
        elif layout == 3:
            tensor = new(value.numel() + 1)[1:].view(value.shape)
        else:
            tensor = new(value.shape)
        return tensor.copy_(value)

    def input(self, *key, shape=None):
        return self.laid_out(self.value(*key, shape=shape))

    def output(self, shape=None):
        return self.input(-1, shape=shape)

    def op(self):
        is_scaled = self.operator == "PREMUL_SUM"
        return _make_nccl_premul_sum(0.5) if is_scaled else getattr(ReduceOp, self.operator)

    def folded(self, *key, shape=None):
        values = [self.value(rank, *key, shape=shape) for rank in self.ranks]
        is_whole = not (self.dtype.is_floating_point or self.dtype.is_complex)
        wide = torch.int64 if is_whole else torch.complex128 if self.dtype.is_complex else float
        total = functools.reduce(FOLDS[self.operator], [it.to(wide) for it in values])
        if self.operator == "AVG":
            total = total // self.size if is_whole else total / self.size
        return (total / 2 if self.operator == "PREMUL_SUM" else total).to(self.dtype)

    def call(self, function, *arguments, **named):
        if self.own.random() < 0.5:
            function(*arguments, **named)
            return
        work = function(*arguments, **named, async_op=True)
        is_future = isinstance(work, torch.Future)
        (work if is_future or self.own.random() < 0.7 else work.get_future()).wait()

    def expect(self, tensors, values):
        for tensor, value in zip(tensors, values, strict=True):
            wide = torch.complex128 if self.dtype.is_complex else torch.float64
            # NCCL and the GPU round a mean in their own ways.
            torch.testing.assert_close(tensor.cpu().to(wide), value.to(wide), rtol=1e-2, atol=0)

    def uneven(self, *key):
        return (random.Random(hash((self.seed, *key))).randrange(4), *self.shape)


def broadcast(case):
    case.moving()
    tensor = case.input(case.rank)
    case.call(dist.broadcast, tensor, case.root)
    case.expect([tensor], [case.value(case.root)])


def all_reduce(case):
    tensor = case.input(case.rank)
    case.call(dist.all_reduce, tensor, case.op())
    case.expect([tensor], [case.folded()])


def all_reduce_coalesced(case):
    tensors = [case.input(case.rank, it, shape=case.uneven(it)) for it in range(3)]
    case.call(dist.all_reduce_coalesced, tensors, case.op())
    case.expect(tensors, [case.folded(it, shape=case.uneven(it)) for it in range(3)])


def reduce(case):
    tensor = case.input(case.rank)
    case.call(dist.reduce, tensor, case.root, case.op())
    case.expect([tensor], [case.folded() if case.rank == case.root else case.value(case.rank)])


def all_gather(case):
    case.moving()
    is_even = case.shared.random() < 0.5
    shapes = [case.shape if is_even else case.uneven(it) for it in case.ranks]
    outputs = [case.output(it) for it in shapes]
    case.call(dist.all_gather, outputs, case.input(case.rank, shape=shapes[case.rank]))
    case.expect(outputs, [case.value(it, shape=shapes[it]) for it in case.ranks])


def all_gather_into_tensor(case):
    case.moving()
    output, input = case.output((case.size, *case.shape)), case.input(case.rank)
    # The input may be this rank's own block of the output, or any other.
    if case.own.random() < 0.5:
        input = output[case.own.choice([case.rank, 0])].copy_(input)
    case.call(dist.all_gather_into_tensor, output, input)
    case.expect(output, [case.value(it) for it in case.ranks])


def all_gather_coalesced(case):
    case.moving()
    shapes = [case.uneven(it) for it in range(2)]
    outputs = [[case.output(it) for it in shapes] for _ in case.ranks]
    inputs = [case.input(case.rank, index, shape=it) for index, it in enumerate(shapes)]
    case.call(dist.all_gather_coalesced, outputs, inputs)
    for rank in case.ranks:
        case.expect(outputs[rank], [case.value(rank, it, shape=shapes[it]) for it in range(2)])


def reduce_scatter(case):
    is_even = case.shared.random() < 0.5
    shapes = [case.shape if is_even else case.uneven(it) for it in case.ranks]
    inputs = [case.input(case.rank, it, shape=shapes[it]) for it in case.ranks]
    output = case.output(shapes[case.rank])
    case.call(dist.reduce_scatter, output, inputs, case.op())
    case.expect([output], [case.folded(case.rank, shape=shapes[case.rank])])
    case.expect(inputs, [case.value(case.rank, it, shape=shapes[it]) for it in case.ranks])


def reduce_scatter_tensor(case):
    input = case.laid_out(torch.stack([case.value(case.rank, it) for it in case.ranks]))
    output = case.own.choice([case.output(), input[case.rank], input[0]])
    case.call(dist.reduce_scatter_tensor, output, input, case.op())
    case.expect([output], [case.folded(case.rank)])


def gather(case):
    case.moving()
    outputs = [case.output() for _ in case.ranks] if case.rank == case.root else None
    case.call(dist.gather, case.input(case.rank), outputs, case.root)
    if outputs:
        case.expect(outputs, [case.value(it) for it in case.ranks])


def scatter(case):
    case.moving()
    inputs = [case.input(it) for it in case.ranks] if case.rank == case.root else None
    output = case.output()
    case.call(dist.scatter, output, inputs, case.root)
    case.expect([output], [case.value(case.rank)])


def all_to_all(case):
    case.moving()
    inputs = [case.input(case.rank, it, shape=case.uneven(case.rank, it)) for it in case.ranks]
    values = [case.value(it, case.rank, shape=case.uneven(it, case.rank)) for it in case.ranks]
    outputs = [case.output(it.shape) for it in values]
    case.call(dist.all_to_all, outputs, inputs)
    case.expect(outputs, values)


def all_to_all_single(case):
    case.moving()
    is_even = case.shared.random() < 0.5
    shape = (lambda *_: (2, *case.shape)) if is_even else case.uneven
    inputs = [case.value(case.rank, it, shape=shape(case.rank, it)) for it in case.ranks]
    values = [case.value(it, case.rank, shape=shape(it, case.rank)) for it in case.ranks]
    input, output = case.laid_out(torch.cat(inputs)), case.output(torch.cat(values).shape)
    if is_even and case.own.random() < 0.3:
        output = input
    splits = [] if is_even else [[len(it) for it in side] for side in (values, inputs)]
    case.call(dist.all_to_all_single, output, input, *splits)
    case.expect([output], [torch.cat(values)])


def coalescing_manager(case):
    shapes = [(it + 1, math.prod(case.shape)) for it in range(2)]
    wholes = [
        case.laid_out(torch.cat([case.value(case.rank, to, shape=it) for to in case.ranks]))
        for it in shapes
    ]
    parts = [case.output(it) for it in shapes]
    device = case.own.choice([None, torch.device(case.device)])
    with dist._coalescing_manager(device=device, async_ops=True) as manager:
        for part, whole in zip(parts, wholes, strict=True):
            dist.reduce_scatter_tensor(part, whole, case.op())
    manager.wait()
    with dist._coalescing_manager(device=device):
        for part, whole in zip(parts, wholes, strict=True):
            dist.all_gather_into_tensor(whole, part)
    case.expect(
        wholes, [torch.cat([case.folded(to, shape=it) for to in case.ranks]) for it in shapes]
    )


def send_and_recv(case):
    case.moving()
    after, before = (case.rank + 1) % case.size, (case.rank - 1) % case.size
    if case.size > 1:
        input, output = case.input(case.rank), case.output()
        calls = [dist.P2POp(dist.isend, input, after), dist.P2POp(dist.irecv, output, before)]
        for work in dist.batch_isend_irecv(case.own.sample(calls, 2)):
            work.wait()
        case.expect([output], [case.value(before)])


CALLS = [
    *(broadcast, all_reduce, all_reduce_coalesced, reduce, gather, scatter),
    *(all_gather, all_gather_into_tensor, all_gather_coalesced, reduce_scatter),
    *(reduce_scatter_tensor, all_to_all, all_to_all_single, coalescing_manager, send_and_recv),
]


def check_random_calls(device, seeds):
    warnings.simplefilter("ignore", FutureWarning)
    # Each reduction that a GPU has not seen is compiled first.
    reduced = REDUCED if device == "cpu" else REDUCED[::17]
    for seed in range(seeds):
        call, case = CALLS[seed % len(CALLS)], Case(seed, device, reduced)
        try:
            call(case)
        except Exception as error:
            raise AssertionError(f"{call.__name__} with {vars(case)}") from error


@pytest.mark.parametrize("size", [1, 2, 3])
def test_random_calls_give_the_models_results(device, size):
    run(lambda _: check_random_calls(device, 600 if device == "cpu" else 90), size)


def test_random_calls_give_the_models_results_between_hosts(monkeypatch):
    monkeypatch.setenv("UNISONO_TRANSPORT", "tcp")
    run(lambda _: check_random_calls("cpu", 150), 3)


def test_every_type_and_operator_reduces():
    def body(_):
        for seed, pair in enumerate(REDUCED):
            case = Case(seed, "cpu", [pair])
            case.shape = (37,)
            all_reduce(case)

    run(body)


def test_object_collectives():
    def body(rank):
        objects = [{"rank": it, "text": "é" * (100_000 * it)} for it in range(2)]
        gathered, one, at_root = [None, None], [objects[rank]], [None, None] if rank else None
        dist.all_gather_object(gathered, objects[rank])
        dist.gather_object(objects[rank], at_root, 1)
        dist.broadcast_object_list(one, 1)
        assert (gathered, at_root, one) == (objects, objects if rank else None, objects[1:])
        dist.scatter_object_list(one, objects[::-1], 0)
        assert one == [objects[1 - rank]]
        (dist.recv_object_list if rank else dist.send_object_list)(one, 1 - rank)
        assert one == objects[1:]

    run(body)


def test_a_groups_methods_take_each_of_their_forms():
    def body(rank):
        group, tensor = dist.group.WORLD, torch.tensor([rank + 1.0])
        assert group.allreduce(tensor, ReduceOp.PRODUCT).result()[0].item() == 2
        group.allreduce(tensors=[tensor], opts=AllreduceOptions()).wait()
        group.reduce(tensor, root=1, op=ReduceOp.SUM).wait()
        outputs = [torch.zeros(1), torch.zeros(1)]
        assert group.allgather(outputs, tensor).get_future().wait() == [4, 8]
        assert group.broadcast(tensor, 1).wait() and tensor.item() == 8
        group.barrier().wait()
        if hasattr(dist, "gather_single"):
            gathered = torch.zeros(2)
            dist.gather_single(tensor + rank, gathered, 0)
            assert gathered.tolist() == [[8, 9], [0, 0]][rank]

    run(body)


def test_tensors_whose_memory_is_not_their_value(device):
    def body(rank):
        from torch.distributed._functional_collectives import all_reduce

        value = torch.tensor([1 + 2j], device=device)
        negated, output = (
            value.clone().conj().imag,
            torch.zeros(1, dtype=value.dtype, device=device),
        )
        dist.all_reduce(negated)
        dist.reduce_scatter_tensor(output, value.repeat(2).conj())
        awaited = all_reduce(torch.ones(3, device=device), "sum", dist.group.WORLD)
        dist.all_reduce(awaited)
        assert (negated.item(), output.item(), awaited.tolist()) == (-4, 2 - 4j, [4] * 3)

        leaf = torch.ones(2, 3, device=device).t().requires_grad_()
        with torch.inference_mode():
            inferred = torch.ones(2, 3, device=device).t()
        for tensor in (leaf, inferred):
            dist.all_reduce(tensor, async_op=True).get_future().wait()
            assert tensor.sum() == 12
        assert leaf._version == 0 and leaf.grad_fn is None

    run(body)


def test_sparse_tensors_add_up():
    def body(rank):
        dense = [torch.eye(4)[: it + 1].repeat(4, 1)[:4] * it for it in range(3)]
        tensor = dense[rank].to_sparse(1)
        dist.all_reduce(tensor)
        assert tensor.is_sparse and torch.equal(tensor.to_dense(), sum(dense))
        # 257 is no bfloat16, so a sum in that type would stay at 256.
        narrow = torch.tensor([1 if rank else 256], dtype=torch.bfloat16).to_sparse()
        dist.all_reduce(narrow)
        assert narrow.dtype == torch.bfloat16 and narrow.to_dense().item() == 258
        with pytest.raises(ValueError, match="only operator for sparse tensors is SUM"):
            dist.all_reduce(tensor, ReduceOp.MAX)

    run(body, 3)


def test_bad_arguments_are_named_and_the_group_goes_on():
    one, two, three = (torch.ones(it) for it in (1, 2, 3))
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    rows = [
        (lambda: dist.all_reduce(one, ReduceOp.BAND), "BitAnd"),
        (lambda: dist.all_reduce(one.bool(), ReduceOp.AVG), "does not apply to torch.bool"),
        (lambda: dist.all_reduce(one.to(torch.float8_e4m3fnuz)), "does not apply to torch.float8"),
        (lambda: dist.all_reduce(one.to("meta")), "a tensor is on meta"),
        (lambda: dist.all_reduce(freed), "storage has been freed"),
        (lambda: dist.broadcast(torch.eye(2).to_sparse(), 0), "layout torch.sparse_coo"),
        (lambda: dist.broadcast(one, group_src=2, async_op=True), "root 2 is not in this team"),
        (lambda: dist.all_gather([one], one), "list has 1 tensors"),
        (lambda: dist.all_gather_into_tensor(three, one), "test_collectives.py:"),
        (lambda: dist.all_gather_into_tensor(two.double(), one), "torch.float32 on cpu"),
        (lambda: dist.all_to_all_single(three, three), "3 rows"),
        (lambda: dist.all_to_all_single(two, three, [1, 1], [4, -1]), r"split sizes are \[4, -1\]"),
        (lambda: dist.group.WORLD.allreduce([one, two]), "one tensor, not 2"),
        (lambda: dist.group.WORLD.allreduce("one"), "needs a tensor, not a str"),
        (lambda: dist.isend(one, group_dst=5), "rank 5 is not in this team"),
    ]

    def body(_):
        warnings.simplefilter("ignore", FutureWarning)
        for call, message in rows:
            with pytest.raises(unisono.InvalidArgumentError, match=message):
                call()
            total = torch.ones(1)
            dist.all_reduce(total)
            assert total == 2

    run(body)
