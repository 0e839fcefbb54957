"""Each way to divide training gives what one process does with the whole batch."""

import contextlib
import copy
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import assert_settled, counting, programs_built
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.tpu.distributed import spmd_safe

from ranks import compiled_for_eight_chips

STEPS = 5


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.Linear(8, 8))


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)


def batch_of(number):
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(number))


def step(model, optimizer, number, device, part=0, parts=1, region=contextlib.nullcontext):
    x = batch_of(number).chunk(parts)[part].to(device)
    with region():
        (model(x) - x.sin()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    whole = (x.full_tensor() if isinstance(x, DTensor) else x for x in model.parameters())
    return [x.detach().cpu() for x in whole]


def alone():
    model = network()
    optimizer = optimizer_of(model)
    for number in range(STEPS):
        step(model, optimizer, number, "cpu")
    return weights(model)


def train(model, part=0, parts=1, region=contextlib.nullcontext):
    optimizer, counts = optimizer_of(model), []
    for number in range(STEPS):
        step(model, optimizer, number, "tpu", part, parts, region)
        counts.append(programs_built())
    assert_settled(counts, after_step=3)
    assert_close(weights(model), alone())


def sharded(model, mesh=None):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def divided(mesh):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(network().to("tpu"), mesh, plan)


def ddp(rank, size):
    with compiled_for_eight_chips():
        train(DistributedDataParallel(network().to("tpu"), device_ids=[rank]), rank, size)


def deep_fused_layers(rank, size):
    def run(x, reduce):
        for weight in weights:
            x = (x + reduce(torch.tanh(x @ weight.to(x.device))).cos() / 4).sin()
        return x

    def across_ranks(x):
        dist.all_reduce(x)
        return x

    weights, x = [torch.randn(8, 8) / 4 for _ in range(48)], torch.randn(4, 8)
    with counting() as grown, torch.tpu.distributed.spmd_safe():
        result = run(x.to("tpu"), across_ranks).cpu()
    assert_close(result, run(x, lambda x: x * size))
    assert (grown["executions"], grown["collectives"]) == (1, 48) and grown["launches"] > 4


def captured_steps(rank, size):
    reference, batches = network(), torch.randn(4, size, 4, 8)
    model = DistributedDataParallel(copy.deepcopy(reference).to("tpu"), device_ids=[rank])
    optimizers = {net: torch.optim.SGD(net.parameters(), 0.1) for net in (reference, model)}
    x, graph = batches[0, rank].to("tpu"), torch.tpu.TPUGraph()

    def learn(net, x):
        optimizers[net].zero_grad()
        net(x).square().mean().backward()
        optimizers[net].step()

    # DDP arranges its buckets anew in the second step, for which it reads from the device.
    for _ in range(2):
        learn(model, x)
        learn(reference, batches[0].flatten(0, 1))
    with torch.tpu.graph(graph):
        learn(model, x)
    for batch in batches[1:]:
        learn(reference, batch.flatten(0, 1))
        x.copy_(batch[rank])
        with counting() as grown:
            graph.replay()
        assert (grown["executions"], grown["collectives"]) == (1, 1)
    assert_close(weights(model), weights(reference))


def ddp_compiled(rank, size):
    train(torch.compile(DistributedDataParallel(network().to("tpu"))), rank, size)


def ddp_with_unused_parameters_and_batch_norm(rank, size):
    model = nn.ModuleList([nn.BatchNorm1d(8), nn.Linear(8, 8)])
    model.forward = lambda x: model[0](x)
    reference, x = copy.deepcopy(model[0]), torch.randn(16, 8)
    reference(x).sin().mean().backward()
    model[0] = nn.SyncBatchNorm.convert_sync_batchnorm(model[0])
    wrapped = DistributedDataParallel(model.to("tpu"), find_unused_parameters=True)
    wrapped(x.chunk(size)[rank].to("tpu")).sin().mean().backward()
    assert_close(model[0].weight.grad.cpu(), reference.weight.grad)
    assert_close(model[0].running_var.cpu(), reference.running_var)


def fsdp(rank, size):
    with compiled_for_eight_chips():
        train(sharded(network()), rank, size)


def tensor_parallel(rank, size):
    with compiled_for_eight_chips():
        train(divided(init_device_mesh("tpu", (size,))))


def tensor_parallel_compiled(rank, size):
    model = torch.compile(divided(init_device_mesh("tpu", (size,))))
    train(model)
    model = torch.compile(divided(init_device_mesh("tpu", (size,))))
    train(model, region=spmd_safe)


def fused_steps(rank, size):
    with compiled_for_eight_chips():
        train(DistributedDataParallel(network().to("tpu")), rank, size, spmd_safe)
        train(sharded(network()), rank, size, spmd_safe)
        train(divided(init_device_mesh("tpu", (size,))), region=spmd_safe)


def mesh_of_both(rank, size):
    mesh = init_device_mesh("tpu", (size // 2, 2), mesh_dim_names=("data", "tensor"))
    train(sharded(divided(mesh["tensor"]), mesh["data"]), rank // 2, size // 2)
    with compiled_for_eight_chips():
        train(sharded(divided(mesh["tensor"]), mesh["data"]), rank // 2, size // 2, spmd_safe)


def checkpoints(rank, size):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model = sharded(network())
    optimizer = optimizer_of(model)
    folders = [os.path.join(os.environ["JOB_FOLDER"], name) for name in ("plain", "async")]
    for number in range(STEPS):
        if number == 2:
            dcp.save(state_of(model, optimizer), checkpoint_id=folders[0])
            saving = dcp.async_save(state_of(model, optimizer), checkpoint_id=folders[1])
        step(model, optimizer, number, "tpu", rank, size)
    saving.result()
    dist.barrier()

    for folder in folders:
        model = sharded(network())
        optimizer = optimizer_of(model)
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        for number in range(2, STEPS):
            step(model, optimizer, number, "tpu", rank, size)
        assert_close(weights(model), alone())
