"""Attention across ranks, and the layouts beyond DDP, FSDP2 and tensor parallelism."""

import contextlib
import copy
import warnings

import tiny_models
import torch
from support import counting
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor import experimental as cp
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.nn import functional
from torch.testing import assert_close
from torch.tpu.distributed import spmd_safe
from transformers.distributed import DistributedConfig

from ranks import libraries, training


def attention_on_dtensors(rank, size):
    def attend(q, k, v, bias):
        return functional.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)

    def run(form, tensors):
        inputs = [x.detach().requires_grad_() for x in tensors]
        output = form(*inputs)
        return output, *torch.autograd.grad(output.sin().sum(), inputs)

    mesh = init_device_mesh("tpu", (size,))
    tensors = [torch.randn(4, 8, 6, 4), *torch.randn(2, 4, 4, 6, 4), torch.randn(1, 8, 6, 6)]
    for axis, form in (
        (0, attend),
        (1, attend),
        (1, torch.compile(attend, fullgraph=True)),
        (2, attend),
    ):
        places = [Shard(axis)] * 3 + [Shard(1) if axis == 1 else Replicate()]
        shards = [
            distribute_tensor(x, mesh, [p], src_data_rank=None)
            for x, p in zip(tensors, places, strict=True)
        ]
        with counting() as grown:
            results = run(form, shards)
        assert axis == 2 or (results[0].placements == (Shard(axis),) and not grown["collectives"])
        assert_close([x.full_tensor().cpu() for x in results], run(attend, tensors))


def context_parallel(rank, size):
    def run(inputs, grad):
        inputs = [x.requires_grad_() for x in inputs]
        y = functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
        return [y.detach(), *torch.autograd.grad(y, inputs, grad)]

    mesh = init_device_mesh("tpu", (size,))
    tensors = [torch.randn(2, heads, 8 * size, 4) for heads in (4, 2, 2, 4)]
    own = [x.to("tpu") for x in tensors]
    with cp.context_parallel(mesh, buffers=own, buffer_seq_dims=[2] * 4):
        results = run([x.clone() for x in own[:3]], own[3])
    whole = context_parallel_unshard(mesh, results, [2] * 4)
    assert_close([x.cpu() for x in whole], run(tensors[:3], tensors[3]))


def hybrid_sharding(rank, size):
    mesh = init_device_mesh("tpu", (size // 2, 2), mesh_dim_names=("replicas", "shards"))
    training.train(training.sharded(training.network(), mesh), rank, size)


def pipeline(rank, size):
    def train(layers, compute):
        optimizer = training.optimizer_of(nn.ModuleList(layers))
        for x in batches:
            with counting() as grown:
                compute(x)
                optimizer.step()
                optimizer.zero_grad()
        return grown["programs"]

    batches = torch.randn(4, 32, 8)
    for kind, per_rank in ((pipelining.Schedule1F1B, 1), (pipelining.ScheduleInterleaved1F1B, 2)):
        whole = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(size * per_rank))
        )
        own = {i: copy.deepcopy(whole[i]).to("tpu") for i in range(rank, len(whole), size)}
        stages = [
            pipelining.PipelineStage(x, i, len(whole), torch.device("tpu")) for i, x in own.items()
        ]
        schedule = kind(stages if per_rank > 1 else stages[0], 32, loss_fn=functional.mse_loss)

        def step(x, schedule=schedule):
            schedule.step(*[x.to("tpu")][: rank == 0], target=x.sin().to("tpu"))

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert train(own.values(), step) == 0
        assert not [each for each in caught if "keeps compiling" in str(each.message)]
        train(whole, lambda x, whole=whole: functional.mse_loss(whole(x), x.sin()).backward())
        for i, layer in own.items():
            assert_close(training.weights(layer), training.weights(whole[i]))


def fsdp_with_experts(rank, size):
    model = tiny_models.qwen3_moe()
    folder = libraries.saved(model, "experts")
    for sharing, experts, is_fused in ((2, 2, 1), (1, 2, 0), (2, size, 0), (2, size, 1)):
        config = DistributedConfig(tp_size=sharing, ep_size=experts, fsdp_size=size // sharing)
        sharded = type(model).from_pretrained(folder, distributed_config=config).train()
        batches = [
            tiny_models.tokens(1, 8 if is_fused else 7 + each) for each in range(size // sharing)
        ]
        model.zero_grad()
        sum(model(x, labels=x).loss / len(batches) for x in batches).backward()
        own = batches[rank // sharing].to("tpu")
        with counting() as grown, spmd_safe() if is_fused else contextlib.nullcontext():
            sharded(own, labels=own, use_cache=False).loss.backward()
        # Transformers looks once at whether the batch is packed. Unfused collectives pass the host.
        assert grown["bytes_to_host"] <= 1 or not is_fused
        for name, x in sharded.named_parameters():
            expected = model.get_parameter(name).grad
            assert_close(x.grad.full_tensor().cpu(), expected, rtol=1e-4, atol=1e-5)
