"""The allreduce of a sparse tensor, which DDP needs for the gradients of sparse embeddings."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from unisono._errors import InvalidArgumentError, MismatchError
from unisono._native import Team
from unisono._work import Completer, Work


def allreduce(team: Team, tensor: Tensor, options: list[Any]) -> None:
    """Sums the ranks' entries in rank order. It blocks, as the lengths must be known first."""
    operators = [getattr(it, "reduceOp", it) for it in options]
    is_sum = all(
        it == dist.ReduceOp.SUM
        for it in operators
        if isinstance(it, dist.ReduceOp | dist.ReduceOp.RedOpType)
    )

    def allgather(own: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
        outputs = [own.new_empty(shape) for shape in shapes]
        if handle := team.allgather(((outputs, own), {})):
            Work(handle, Completer()).wait()
        return outputs

    own = tensor.detach().coalesce()
    indices, values = own.indices(), own.values()
    header = torch.tensor([len(values), is_sum, own.sparse_dim(), *own.shape], device="cpu")
    headers = [it.tolist() for it in allgather(header, [header.shape] * team.size)]
    for rank, (_, _, *shape) in enumerate(headers):
        if shape != headers[0][2:]:
            raise MismatchError(
                f"ranks 0 and {rank} have sparse tensors of other shapes", [0, rank]
            )
    if not all(it[1] for it in headers):
        raise InvalidArgumentError("the only operator for sparse tensors is SUM")
    all_indices = allgather(indices, [(len(indices), it[0]) for it in headers])
    all_values = allgather(values, [(it[0], *values.shape[1:]) for it in headers])
    terms = torch.cat(all_values)
    # `coalesce` adds in the type of the values, which would round after each rank's term.
    if terms.is_floating_point() and terms.itemsize < 4:
        terms = terms.float()
    total = torch.sparse_coo_tensor(
        torch.cat(all_indices, 1), terms, own.shape, check_invariants=False
    )
    with torch.no_grad():
        tensor.copy_(total.coalesce().to(own.dtype))
