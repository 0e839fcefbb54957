"""Pre-trains a Llama on the bytes of a text, with FSDP2 and tensor parallelism.

    torchrun --nproc-per-node 4 examples/pretrain.py --tensor 2

With `--checkpoints` it saves as it goes, and starts from the last whole checkpoint that is there.
"""

import argparse
import contextlib
import pathlib
import pydoc_data.topics
import time
from typing import Any

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

HEAD = 64
# In bfloat16, by the names that the chips give themselves.


def build(options: argparse.Namespace, mesh: DeviceMesh) -> Any:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=options.width,
        intermediate_size=3 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // HEAD,
        use_cache=False,
    )
    torch.manual_seed(0)
    model: Any = LlamaForCausalLM(config)
    plan: dict[str, Any] = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
    plan |= {f"mlp.{x}_proj": ColwiseParallel() for x in ("gate", "up")}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        parallelize_module(layer, mesh["tensor"], plan)
        if options.compile:
            layer.compile()
        fully_shard(layer, mesh=mesh["data"], mp_policy=policy)
    return fully_shard(model, mesh=mesh["data"], mp_policy=policy)


def peak_of(device: str) -> float:
    """The operations a second of a known chip, or else those of a large product."""
    if device == "tpu" and (known := torch.tpu.get_device_properties().bf16_flops_per_device):
        return float(known)
    x, times = torch.ones(2048, 2048, dtype=torch.bfloat16).to(device), []
    for _ in range(4):
        start = time.perf_counter()
        (x @ x).sum().item()
        times.append(time.perf_counter() - start)
    return 2 * len(x) ** 3 / min(times)


def state_of(model: Any, optimizer: Any) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model: Any, optimizer: Any, folder: pathlib.Path) -> int:
    """Gives the count of steps so far. A checkpoint is whole once it has its metadata."""
    state = state_of(model, optimizer)
    steps = max((int(x.parent.name) for x in folder.glob("[0-9]*/.metadata")), default=0)
    if steps:
        dcp.load(state, checkpoint_id=folder / str(steps))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    return steps


def parse() -> tuple[argparse.Namespace, torch.Tensor, int]:
    parser = common.parser(__doc__)
    parser.add_argument("--text", type=argparse.FileType("rb"), help="by default Python's manual")
    parser.add_argument("--checkpoints", type=common.new_folder)
    for name, default, meaning in (
        ("tensor", 1, "ranks that share each layer"),
        ("steps", 30, "in all"),
        ("every", 10, "steps between checkpoints"),
        ("layers", 4, None),
        ("width", 256, None),
        ("length", 256, "of a sequence"),
        ("batch", 4, "sequences for each group of ranks that share their layers"),
    ):
        parser.add_argument(f"--{name}", type=common.positive, default=default, help=meaning)
    options = parser.parse_args()
    text = (
        options.text.read()
        if options.text
        else " ".join(pydoc_data.topics.topics.values()).encode()
    )
    if len(text) <= options.length:
        parser.error(f"expected a text of more than {options.length} bytes, but got {len(text)}")
    _, ranks = common.join_job(options.device)
    if not dist.is_initialized():
        parser.error("start it with torchrun")
    if ranks % options.tensor or options.width % (HEAD * options.tensor):
        parser.error(f"--tensor must divide the {ranks} ranks, and the heads of {HEAD} features")
    return options, torch.frombuffer(bytearray(text), dtype=torch.uint8), ranks


def main() -> None:
    options, text, ranks = parse()
    shape = ranks // options.tensor, options.tensor
    mesh = init_device_mesh(options.device, shape, mesh_dim_names=("data", "tensor"))
    model = build(options, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    done = resume(model, optimizer, options.checkpoints) if options.checkpoints else 0

    tokens, peak = shape[0] * options.batch * options.length, ranks * peak_of(options.device)
    weights = sum(x.numel() for x in model.parameters())
    flops = tokens * (6 * weights + 6 * options.layers * options.width * options.length)
    fused: Any = (
        torch.tpu.distributed.spmd_safe if options.device == "tpu" else contextlib.nullcontext
    )
    for step in range(done + 1, options.steps + 1):
        start, draw = time.perf_counter(), torch.Generator().manual_seed(step)
        first = torch.randint(
            len(text) - options.length, (shape[0], options.batch, 1), generator=draw
        )
        own = first[mesh["data"].get_local_rank()] + torch.arange(options.length)
        batch = text[own].long().to(options.device)
        with fused():
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss := loss.detach(), group=mesh["data"].get_group())
        mean, seconds = loss.item() / shape[0], time.perf_counter() - start
        if dist.get_rank() == 0:
            rates = (
                f"{tokens / seconds:,.0f} tokens a second, {flops / seconds / peak:.1%} of the peak"
            )
            print(f"step {step}: loss {mean:.6f}, {rates}", flush=True)
        if options.checkpoints and step % options.every == 0:
            dcp.save(state_of(model, optimizer), checkpoint_id=options.checkpoints / str(step))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
