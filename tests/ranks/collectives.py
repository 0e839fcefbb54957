import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support import counting
from torch.testing import assert_close
from torch.tpu.distributed import spmd_safe

from ranks import compiled_for_eight_chips, exchanges
from ranks.exchanges import data


def every_index_is_the_ranks_own_device(rank, size):
    assert torch.tpu.device_count() == size
    assert torch.tpu.current_device() == int(os.environ["LOCAL_RANK"])
    torch.tpu.set_device(rank)
    total = sum(torch.ones(2, device=name) for name in ("tpu", "tpu:0", f"tpu:{rank}"))
    assert total.device == torch.device("tpu", rank)
    assert total.tolist() == [3, 3]


def match_gloo(rank, size):
    exchanges.compare_with_gloo(dist.group.WORLD, "tpu", dist.group.WORLD)


def objects_barriers_and_subgroups(rank, size):
    for backend in ("tpu_dist", "tpu", "tpu:tpu_dist", "cpu:gloo,tpu:tpu_dist"):
        group, seen = dist.new_group(backend=backend), [None] * size
        dist.all_gather_object(seen, torch.full((2,), rank, device="tpu"), group)
        assert [(x.device.type, *x.tolist()) for x in seen] == [("tpu", i, i) for i in range(size)]
        dist.all_gather_object(seen, {"rank": rank}, group)
        assert seen == [{"rank": each} for each in range(size)]
        dist.barrier(group, device_ids=[rank])
        assert group.name() != "undefined"
    halves = [dist.new_group(list(range(first, size, 2))) for first in range(2)]
    x = torch.full((2,), rank + 1.0, device="tpu")
    dist.all_reduce(x, group=halves[rank % 2], async_op=True).get_future().wait()
    assert x.tolist() == [sum(range(rank % 2 + 1, size + 1, 2))] * 2


def views_and_batches_of_messages(rank, size):
    x = torch.zeros(4, 4, device="tpu")
    x[:, 1] = rank + 1
    dist.all_reduce(x[::2, 1])
    assert x[:, 1].tolist() == [size * (size + 1) / 2, rank + 1] * 2
    ring = [
        dist.P2POp(dist.isend, data(rank, "tpu", 4), (rank + 1) % size),
        dist.P2POp(dist.irecv, x[3], (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert_close(x[3].cpu(), data((rank - 1) % size, "cpu", 4))
    if rank == 0:
        assert dist.recv(x) == size - 1
    elif rank == size - 1:
        dist.send(x, 0)


def uneven_parts_stop_compiling(rank, size):
    def exchange(count):
        sent = [count + rank + other for other in range(size)]
        result = torch.empty(sum(sent), 3, device="tpu")
        dist.all_to_all_single(result, torch.full((sum(sent), 3), 1.0 + rank).to("tpu"), sent, sent)
        assert result.cpu()[:, 0].tolist() == [1 + i for i, n in enumerate(sent) for _ in range(n)]

    for count in (17, 18, 19):
        exchange(count)
    with counting() as grown:
        for count in (20, 21, 22, 23):
            exchange(count)
    assert grown["programs"] <= 2


def functional_step(x):
    world = dist.group.WORLD
    y = functional.all_reduce(x.sin(), "sum", world)
    y = functional.all_gather_tensor(y * x, 0, world)
    y = functional.reduce_scatter_tensor(y.cos(), "sum", 0, world)
    dist.all_reduce(y, dist.ReduceOp.MAX)
    return y + x


def functional_eager_and_compiled(rank, size):
    def step(x):
        y = functional.all_to_all_single(functional_step(x), None, None, dist.group.WORLD)
        return functional.broadcast(y + 1, 1, dist.group.WORLD) + x

    expected = step(data(rank, "cpu", 4, 3))
    for form in (step, torch.compile(step, fullgraph=True)):
        assert_close(form(data(rank, "tpu", 4, 3)).cpu(), expected)


def the_rest_compiled(rank, size):
    sent, received = [each + 1 for each in range(size)], [rank + 1] * size

    def step(x):
        parts = functional.all_to_all_single(x.sin(), received, sent, dist.group.WORLD)
        own = x[:size] + parts.sum()
        dist.scatter(own, [x[:size] + each for each in range(size)] if rank == 1 else None, 1)
        gathered = [torch.zeros_like(own) for _ in range(size)]
        dist.gather(own * 2, gathered if rank == 0 else None, 0)
        dist.barrier()
        if rank < 2:
            dist.send(own + 1, 1) if rank == 0 else dist.recv(own, 0)
        return own + sum(gathered)

    x = data(rank, "cpu", sum(sent), 3)
    assert_close(torch.compile(step)(x.to("tpu")).cpu(), step(x))


def ranks_may_cut_differently(rank, size):
    def run(device):
        x, y = data(rank, device, 4), data(rank + 9, device, 4)
        for step in range(3):
            x, y = x * 0.5 + y, y.sin()
            if rank == step % size:
                x.sum().item()
            dist.all_reduce(x)
            # Only one rank uses the result, and it must run on all of them.
            unused = y + 1
            dist.all_reduce(unused)
            y = unused if rank == 0 else y
        return x.cpu()

    assert_close(run("tpu"), run("cpu"))


def spmd_safe_fuses(rank, size):
    expected, x = functional_step(data(rank, "cpu", 4, 3)), data(rank, "tpu", 4, 3)
    fuses = torch.tpu.platform() in ("cpu", "tpu")
    with compiled_for_eight_chips():
        for form in (functional_step, torch.compile(functional_step, fullgraph=True)):
            with counting() as grown:
                result = spmd_safe(form)(x)
            assert_close(result.cpu(), expected)
            assert grown["collectives"] == 4
            assert grown["executions"] == 1 or not fuses


def spmd_safe_allows_offsets_and_roots(rank, size):
    def run(device):
        x = data(0, device, 2 * size, 3)
        with spmd_safe():
            own = x[2 * rank : 2 * rank + 2] * (rank + 1)
            dist.all_reduce(own)
            shared = own + rank
            dist.broadcast(shared, 1)
            piece = torch.empty_like(own)
            dist.scatter(piece, [shared] * size if rank == 0 else None, 0)
            dist.all_reduce(piece)
        return [x.cpu() for x in (own, shared, piece)]

    assert_close(run("tpu"), run("cpu"))


def mismatches_are_errors(rank, size):
    x = torch.ones(4, device="tpu")
    with pytest.raises(RuntimeError, match=r"rank 0 is at an all-reduce \(Add\) of 3 elements"):
        dist.all_reduce(x[: 3 if rank == 0 else 4])
    with pytest.raises(ValueError, match="rank 0 sends 1 to rank 1, which expects 2"):
        splits = [1 if rank == 0 else 2] * size
        dist.all_to_all_single(x.new_empty(sum(splits)), x.new_ones(sum(splits)), splits, splits)
    if torch.tpu.platform() in ("cpu", "tpu"):
        for logs in (False, True):
            with pytest.raises(RuntimeError, match=r"ranks disagree.*spmd_safe"), spmd_safe():
                kept, y = x * 2, x.sin() if rank == 0 and not logs else x.cos()
                dist.all_reduce(y)
                if logs and rank == 0:
                    y.sum().item()
                dist.all_reduce(y)
            assert kept.tolist() == [2] * 4
            with pytest.raises(RuntimeError, match="ranks disagree"):
                y.cpu()
    dist.all_reduce(x)
    assert x.tolist() == [size] * 4


def a_bad_index_leaves_no_rank_waiting(rank, size):
    y = torch.ones(3).to("tpu")[torch.tensor([7 if rank == 0 else 1]).to("tpu")]
    dist.all_reduce(y)
    if rank == 0:
        with pytest.raises(IndexError, match="out of range"):
            y.cpu()
