"""Collectives along a dimension, of ragged rows, and of several tensors. None has a gradient."""

import datetime
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group

from torch_tpu._compile import constant

_collectives: Any = torch.ops._c10d_functional
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
# Up to here, a ragged exchange sends every row to every rank, so that no size is read.
MOST_RANKS_WITHOUT_A_READ = 8


def _group(op: str, group: dist.ProcessGroup | None) -> tuple[int, str]:
    group = group or dist.group.WORLD
    if group is None:
        raise RuntimeError(f"{op} needs torch.distributed.init_process_group first")
    return group.size(), group.group_name


def _gather(x: Tensor, size: int, name: str) -> Tensor:
    gathered: Tensor = _collectives.wait_tensor(
        _collectives.all_gather_into_tensor(x.detach().contiguous(), size, name)
    )
    return gathered


def all_gather_dim(input: Tensor, dim: int, group: dist.ProcessGroup | None = None) -> Tensor:
    """The ranks' tensors, joined along `dim`."""
    gathered = _gather(input.movedim(dim, 0), *_group("all_gather_dim", group))
    return gathered.movedim(0, dim).contiguous()


def reduce_scatter_dim(
    input: Tensor, dim: int, group: dist.ProcessGroup | None = None, reduce_op: str = "sum"
) -> Tensor:
    """This rank's part, along `dim`, of the reduction of the ranks' tensors."""
    size, name = _group("reduce_scatter_dim", group)
    if reduce_op not in _REDUCTIONS:
        raise ValueError(
            f"reduce_scatter_dim expected reduce_op to be one of {_REDUCTIONS}, but got "
            f"{reduce_op!r}"
        )
    if input.size(dim) % size != 0:
        raise ValueError(
            f"reduce_scatter_dim expected dimension {dim} to be a multiple of the {size} ranks, "
            f"but got sizes {list(input.shape)}"
        )
    rows = input.detach().movedim(dim, 0).contiguous()
    part: Tensor = _collectives.wait_tensor(
        _collectives.reduce_scatter_tensor(rows, reduce_op, size, name)
    )
    return part.movedim(0, dim).contiguous()


@constant
def _place_in(name: Any) -> tuple[int, int]:
    group = _resolve_process_group(name)
    return group.rank(), group.size()


def ragged_all_to_all(
    operand: Tensor,
    output: Tensor,
    input_offsets: Tensor,
    send_sizes: Tensor,
    output_offsets: Tensor,
    recv_sizes: Tensor,
    process_group_name: str,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Gives `output` with the rows that the ranks send to this one.

    The `send_sizes[j]` rows of `operand` from `input_offsets[j]` land on rank j at
    `output_offsets[j]`. From rank j come `recv_sizes[j]` rows. With k times as many entries as
    ranks, each rank gets k such runs. The operands of all ranks have the same sizes.
    """
    rank, size = _place_in(process_group_name)
    tables = [input_offsets, send_sizes, output_offsets, recv_sizes]
    count = send_sizes.numel()
    if (
        count == 0
        or count % size
        or any(x.shape != (count,) or x.is_floating_point() for x in tables)
    ):
        raise ValueError(
            f"ragged_all_to_all expected offsets and sizes to be vectors of integers, equally many "
            f"for each of {size} ranks, but got sizes {[list(x.shape) for x in tables]}"
        )
    if operand.dim() == 0 or operand.shape[1:] != output.shape[1:] or operand.dtype != output.dtype:
        raise ValueError(
            f"ragged_all_to_all expected rows of one type, but got {operand.dtype} "
            f"{list(operand.shape)} and {output.dtype} {list(output.shape)}"
        )
    told = _gather(torch.stack(tables[:3], 1), size, process_group_name).view(size, size, -1, 3)
    starts, lengths, places = told[:, rank].reshape(count, 3).unbind(1)
    fits = (starts >= 0) & (starts + lengths <= len(operand)) & (lengths >= 0)
    fits &= (places >= 0) & (places + lengths <= len(output))
    torch._assert_async(
        ((fits | (lengths == 0)) & (lengths == recv_sizes)).all(),
        "ragged_all_to_all: a run lies outside its tensor, or is not as long as recv_sizes says",
    )
    if size <= MOST_RANKS_WITHOUT_A_READ:
        arrived = _gather(operand, size, process_group_name)
        starts = starts + torch.arange(count, device=starts.device) // (count // size) * len(
            operand
        )
    else:
        sent, received = (x.view(size, -1).sum(1).tolist() for x in (send_sizes, lengths))
        sources, _ = _sources(
            sum(sent), send_sizes.cumsum(0) - send_sizes, send_sizes, input_offsets
        )
        arrived = _collectives.wait_tensor(
            _collectives.all_to_all_single(
                operand.detach()[sources], received, sent, process_group_name
            )
        )
        starts = lengths.cumsum(0) - lengths
    result = output.detach().clone()
    if len(arrived) > 0:
        sources, is_written = _sources(len(output), places, lengths, starts)
        rows = arrived[sources.clamp(0, len(arrived) - 1)]
        result = torch.where(is_written.view(-1, *[1] * (rows.dim() - 1)), rows, result)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _sources(rows: int, places: Tensor, lengths: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, where it comes from and whether it does, if runs move from starts to places."""
    within = torch.arange(rows, device=places.device, dtype=places.dtype)[:, None] - places
    is_inside = (within >= 0) & (within < lengths)
    return torch.where(is_inside, within + starts, 0).amax(1), is_inside.any(1)


class _Works(dist.Work):
    def __init__(self, works: Sequence[Any]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: datetime.timedelta = datetime.timedelta()) -> bool:
        return all([work.wait(timeout) for work in self._works])

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)


def send(tensors: Sequence[Tensor], dst: int, tag: int) -> dist.Work:
    """Begins to send to a rank of the default group."""
    return _Works([dist.isend(tensor, dst, tag=tag) for tensor in tensors])


def recv(tensors: Sequence[Tensor], src: int, tag: int) -> dist.Work:
    """Begins to receive into `tensors`, from a rank of the default group."""
    return _Works([dist.irecv(tensor, src, tag=tag) for tensor in tensors])
