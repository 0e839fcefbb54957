"""Every collective, on one rank of a group. Each gives what that rank holds afterwards.

The same code runs on "tpu" and, through Gloo, on the CPU.
"""

import torch
from torch.distributed import ReduceOp, _make_nccl_premul_sum
from torch.distributed import distributed_c10d as c10d


def data(rank, device, *shape, dtype=torch.float32):
    values = torch.randn(
        shape, generator=torch.Generator().manual_seed(rank + 1), dtype=torch.float64
    )
    if dtype == torch.bool:
        return (values > 0).to(device)
    if dtype.is_complex:
        return torch.complex(values, values.flip(0)).to(device, dtype)
    # Whole numbers, so that the order of a sum does not matter.
    return (values * 2).round().to(torch.int64).to(dtype).to(device)


def options(kind, **fields):
    made = kind()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def all_reduce(group, x, op):
    group.allreduce([x], options(c10d.AllreduceOptions, reduceOp=op)).wait()
    return x


def reductions(group, device):
    cases = [(op, torch.float32) for op in ("SUM", "PRODUCT", "MIN", "MAX")]
    cases += [(op, torch.int32) for op in ("BAND", "BOR", "BXOR")]
    cases += [("SUM", dtype) for dtype in (torch.bfloat16, torch.float64, torch.int64, torch.uint8)]
    cases += [("MAX", torch.int64), ("MIN", torch.bool)]
    return [
        all_reduce(group, data(group.rank(), device, 3, 5, dtype=dtype), getattr(ReduceOp, op))
        for op, dtype in cases
    ]


def movements(group, device, dtype=torch.float32):
    rank, size = group.rank(), group.size()

    def own(*shape):
        return data(rank, device, *shape, dtype=dtype)

    def blank(*shape):
        return torch.zeros(shape, dtype=dtype).to(device)

    shared, joined, swapped = own(3, 2), blank(3 * size, 2), blank(2 * size, 3)
    listed = [blank(3, 2) for _ in range(size)]
    group.broadcast([shared], options(c10d.BroadcastOptions, rootRank=size - 1)).wait()
    group._allgather_base(joined, own(3, 2)).wait()
    group.allgather([listed], [own(3, 2)]).wait()
    group.alltoall_base(swapped, own(2 * size, 3), [], []).wait()
    return [shared, joined, *listed, swapped]


def scatters(group, device):
    rank, size = group.rank(), group.size()
    part, piece, total = (data(rank, device, 3, 2) for _ in range(3))
    group._reduce_scatter_base(part, data(rank, device, 3 * size, 2)).wait()
    pieces = [[data(10 + each, device, 3, 2) for each in range(size)]] if rank == 1 else []
    group.scatter([piece], pieces, options(c10d.ScatterOptions, rootRank=1)).wait()
    gathered = [torch.zeros(4).to(device) for _ in range(size)] if rank == 1 else []
    group.gather(
        [gathered] if gathered else [],
        [data(rank, device, 4)],
        options(c10d.GatherOptions, rootRank=1),
    ).wait()
    group.reduce([total], options(c10d.ReduceOptions, rootRank=1)).wait()
    return [part, piece, *gathered, *([total] if rank == 1 else [])]


def uneven(group, device, shift=0):
    rank, size = group.rank(), group.size()
    sent = [(rank + 2 * other + shift) % 4 for other in range(size)]
    received = [(other + 2 * rank + shift) % 4 for other in range(size)]
    result = torch.zeros(sum(received), 3).to(device)
    group.alltoall_base(result, data(rank, device, sum(sent), 3), received, sent).wait()
    return [result]


def messages(group, device):
    """Along a chain, each adding its own: alone, and then in batches, which the devices carry."""

    def post(op, tensor, peer):
        if not is_batch:
            return op([tensor], peer, 0).wait()
        group._start_coalescing(tensor.device)
        op([tensor], peer, 0)
        return group._end_coalescing(tensor.device).wait()

    rank, results = group.rank(), []
    for is_batch in (False, device != "cpu"):  # noqa: B007
        results.append(x := torch.zeros(2, 3).to(device))
        if rank > 0:
            post(group.recv, x, rank - 1)
        if rank < group.size() - 1:
            post(group.send, x + data(rank, device, 2, 3), rank + 1)
    return results


def beyond_gloo(group, device):
    """What Gloo lacks, next to what it must give."""
    rank, size = group.rank(), group.size()

    def everyone(*shape, dtype=torch.float32):
        return torch.stack([data(each, "cpu", *shape, dtype=dtype) for each in range(size)])

    def reduced(op, dtype=torch.float32):
        return all_reduce(group, data(rank, device, 6, dtype=dtype), op)

    ragged = [torch.zeros(each + 1, 2).to(device) for each in range(size)]
    group.allgather([ragged], [data(rank, device, rank + 1, 2)]).wait()
    share = torch.zeros(rank + 1).to(device)
    group.reduce_scatter([share], [[data(rank, device, each + 1) for each in range(size)]]).wait()
    parts = [torch.zeros(each + 1).to(device) for each in range(size)]
    group.alltoall(parts, [data(rank, device, rank + 1) + each for each in range(size)]).wait()
    odd = torch.tensor([-0.0, 1e-42, float("nan")] if rank == 0 else [1.0, 2.0, 3.0]).to(device)
    group.broadcast([odd]).wait()
    return [
        (reduced(ReduceOp.AVG), everyone(6).mean(0)),
        (reduced(_make_nccl_premul_sum(0.5)), everyone(6).sum(0) / 2),
        (reduced(ReduceOp.SUM, torch.bool), everyone(6, dtype=torch.bool).any(0)),
        (reduced(ReduceOp.SUM, torch.int16), everyone(6, dtype=torch.int16).sum(0).short()),
        (reduced(ReduceOp.SUM, torch.complex64), everyone(6, dtype=torch.complex64).sum(0)),
        (ragged[-1], data(size - 1, "cpu", size, 2)),
        (share, everyone(rank + 1).sum(0)),
        (parts[-1], data(size - 1, "cpu", size) + rank),
        (odd.cpu().view(torch.int32), torch.tensor([-0.0, 1e-42, float("nan")]).view(torch.int32)),
    ]


def compare_with_gloo(group, device, gloo, dtypes=(torch.bfloat16, torch.int64, torch.bool)):
    for exchange in (reductions, movements, scatters, uneven, messages):
        actual = [x.cpu() for x in exchange(group, device)]
        torch.testing.assert_close(actual, exchange(gloo, "cpu"), rtol=0, atol=0)
    for dtype in dtypes:
        actual = [x.cpu() for x in movements(group, device, dtype)]
        torch.testing.assert_close(actual, movements(gloo, "cpu", dtype), rtol=0, atol=0)
    for actual, expected in beyond_gloo(group, device):
        torch.testing.assert_close(actual.cpu(), expected)
