"""When collectives join a program, and when they do not."""

import pytest
import tiny_models
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support import counting, padding
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.tpu.distributed import spmd_safe

from ranks import training


def data(seed, device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def exchange(x, groups):
    for group in groups:
        x = functional.all_gather_tensor(x.sin(), 0, group)
        x = functional.all_to_all_single(x.cumsum(0) / 4, None, None, group)
        x = functional.reduce_scatter_tensor(x.cos(), "sum", 0, group)
        x = functional.all_reduce(x - x.mean(), "sum", group)
    return x + 1


def groups_of(size):
    mesh = init_device_mesh("tpu", (size // 2, 2))
    return [group for group in mesh.get_all_groups() if group.size() > 1]


def compiled_graphs_fuse(rank, size):
    groups, compiled = groups_of(size), torch.compile(exchange, fullgraph=True)
    for seed in (rank, rank + 5):
        x = data(seed, "tpu", 4, 3)
        with counting() as grown:
            result = compiled(x, groups).cpu()
        assert_close(result, exchange(x.cpu(), groups))
        assert (grown["executions"], grown["collectives"]) == (1, 4 * len(groups))


def a_rank_may_go_its_own_way(rank, size, has_values=True):
    """In turn each rank logs, runs the ops uncompiled, and has another graph."""
    groups, compiled = groups_of(size), torch.compile(exchange, fullgraph=True)
    other = torch.compile(lambda x, groups: exchange(x * 2 / 2, groups), fullgraph=True)

    def logging(x, groups):
        x.sum().item()
        return compiled(x, groups)

    x = data(rank, "tpu", 4, 3)
    expected = exchange(x.cpu(), groups)
    for odd in range(size):
        for form in (logging, exchange, other, compiled):
            with counting() as grown:
                result = (form if rank == odd else compiled)(x + 0, groups).cpu()
            if has_values:
                assert_close(result, expected)
            assert (grown["executions"] <= 3) == (form in (logging, compiled))


def posts_keep_their_order(rank, size):
    """For a plugin that poses as a TPU and computes nothing. There a collective does not wait."""
    a_rank_may_go_its_own_way(rank, size, has_values=False)


def subgroups_fuse_alone(rank, size):
    group, x = groups_of(size)[-1], data(rank, "tpu", 4, 3)
    if rank < 2:
        with counting() as grown:
            result = torch.compile(exchange, fullgraph=True)(x, [group]).cpu()
        assert_close(result, exchange(x.cpu(), [group]))
        assert grown["executions"] == 1


def exchanged_sizes_are_padded(rank, size):
    groups = [dist.group.WORLD]
    with padding("poisoned"):
        for length in (5, 6, 9, 7):
            x = data(rank, "tpu", 2, length, 3)
            with counting() as grown, spmd_safe():
                result = exchange(x.flatten(0, 1), groups)
            assert_close(result.cpu(), exchange(x.cpu().flatten(0, 1), groups))
    assert grown["programs"] == 0
    with pytest.raises(RuntimeError, match="different sizes"), spmd_safe():
        dist.all_reduce(torch.ones(3 + rank, device="tpu"))


def lengths_that_change_settle(rank, size):
    """Each rank has a length of its own."""
    models = training.sharded(training.network()), training.network()
    optimizers = [training.optimizer_of(model) for model in models]
    lengths, programs = torch.randint(20, 200, (24, size)).tolist(), []
    for step, row in enumerate(lengths):
        batches = [data(step * size + each, "cpu", 2, n, 8) for each, n in enumerate(row)]
        with counting() as grown, spmd_safe():
            models[0](batches[rank].to("tpu")).square().mean().backward()
            optimizers[0].step()
            optimizers[0].zero_grad()
        sum(models[1](x).square().mean() / size for x in batches).backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        programs.append(grown["programs"])
    assert_close(*map(training.weights, models))
    assert grown["executions"] <= 2 and sum(programs[12:]) == 0, programs


def a_language_model_settles(rank, size):
    """The ranks' batches differ in length, and some have no padding."""
    model, reference = tiny_models.llama(), tiny_models.llama()
    reference.load_state_dict(model.state_dict())
    for module in (*model.model.layers, model):
        fully_shard(module)
    for step, row in enumerate(torch.randint(9, 30, (5, size)).tolist()):
        batches = [{"input_ids": tiny_models.tokens(2, length)} for length in row]
        for each, batch in enumerate(batches):
            batch |= {"labels": batch["input_ids"], "attention_mask": torch.ones(2, row[each])}
            batch["attention_mask"][0, -3:] = (step + each) % 2
            (reference(**batch, use_cache=False).loss / size).backward()
        with counting() as grown, spmd_safe():
            own = {name: x.to("tpu") for name, x in batches[rank].items()}
            model(**own, use_cache=False).loss.backward()
    assert (grown["programs"], grown["executions"]) == (0, 1)
    for x, y in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(x.grad.full_tensor().cpu(), y.grad, rtol=1e-4, atol=1e-5)
