"""The programs that are replayed. They use only what every release offers."""

import contextlib
import functools
import os
import re

import torch
import torch.distributed as dist
import torch.nn.functional as F

LANGUAGE_MODELS = ("llama", "gpt2", "t5", "qwen3_moe", "qwen3_5", "gemma4_moe")


def model_named(name):
    import tiny_models  # It takes seconds.

    return getattr(tiny_models, name)().to("tpu")


def tokens(*shape):
    return torch.randint(3, 200, shape).to("tpu")


def train(model, losses, optimizer=torch.optim.AdamW):
    optimizer = optimizer(model.parameters(), lr=0.1)
    for loss in losses:
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def train_on_text(name, compiled=False, checkpointed=False):
    model = model_named(name)
    if checkpointed:
        model.gradient_checkpointing_enable()
    forward = torch.compile(model) if compiled else model
    lengths = (9, 9) if compiled else (9, 9, 12, 7)
    batches = [tokens(2, length) for length in lengths]
    train(model, [lambda x=x: forward(input_ids=x, labels=x).loss for x in batches])


def generate(name, dtype, **options):
    model = model_named(name).to(dtype).eval()
    for length in (5, 8):
        model.generate(tokens(2, length), max_new_tokens=4, **options)


def train_on_pictures():
    model = model_named("resnet")
    batches = [torch.randn(size, 3, 16, 16).to("tpu") for size in (2, 3, 5)]
    train(model, [lambda x=x: model(x).logits.sum() for x in batches], torch.optim.SGD)
    with torch.no_grad():
        return model.eval()(batches[0])


def attend(lengths, dtype):
    for length in lengths:
        q, k, v = (torch.randn(1, 2, length, 32).to("tpu", dtype).requires_grad_() for _ in "qkv")
        F.scaled_dot_product_attention(q, k, v, is_causal=True).sum().backward()


def long_rows():
    return torch.ones(1 << 20, device="tpu").view(4, -1).sin().flatten()


def top_k():
    return torch.randn(3, 4096).to("tpu").topk(4)


def foreign_function():
    import jax

    from torch_tpu._internal.pallas import jax_op

    def both(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return x + 1, x.sum(0)

    return jax_op("replay::both", both)(torch.ones(8, 128, device="tpu").cos())


def smoke():
    def training():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()).to("tpu")
        train(model, [lambda: model(torch.ones(2, 4, device="tpu")).amax()] * 2, torch.optim.SGD)

    yield "training", training


def models():
    for name in LANGUAGE_MODELS:
        yield f"train-{name}", functools.partial(train_on_text, name)
        yield f"generate-{name}", functools.partial(generate, name, torch.float32)
    yield "compiled", functools.partial(train_on_text, "llama", compiled=True)
    yield "checkpointed", functools.partial(train_on_text, "llama", checkpointed=True)
    yield "sampled", functools.partial(generate, "llama", torch.bfloat16, do_sample=True)
    yield "pictures", train_on_pictures
    yield "attention", functools.partial(attend, (20, 30), torch.float32)
    yield "long-attention", functools.partial(attend, (600, 700), torch.bfloat16)
    yield from ((case.__name__, case) for case in (long_rows, top_k, foreign_function))


def operators():
    from conformance import forms
    from conformance import operators as database

    def run(entry, form, dtype):
        # A later sample with other sizes is padded.
        results = []
        for sample in database.samples_of(entry, form, getattr(torch, dtype), 3):
            results.append(getattr(forms, form)(entry, sample, "tpu"))
            torch.tpu.synchronize()

    wanted = {("forward", "float32"), ("forward", "int64"), ("backward", "float32")}
    for name, entry in database.ENTRIES.items():
        for form, dtype in sorted(wanted.intersection(database.variants(name))):
            yield f"{name}-{form}-{dtype}", functools.partial(run, entry, form, dtype)


def random_programs():
    import fuzz.program

    def run(seed):
        program = fuzz.generate(seed)
        with torch.tpu.eager_mode(torch.tpu.EagerMode[program.mode]):
            return [fuzz.program.observe(program, "tpu", size) for size in program.sizes]

    return ((str(seed), functools.partial(run, seed)) for seed in range(100))


def collectives(region):
    rank, size = dist.get_rank(), dist.get_world_size()
    with region():
        for dtype in (torch.float32, torch.int64):
            x = torch.ones(4, 6, dtype=dtype, device="tpu")[:, rank : rank + 3] * 2
            whole = x.new_empty(4 * size, 3)
            dist.all_reduce(x)
            dist.all_gather_into_tensor(whole, x)
            dist.reduce_scatter_tensor(x, whole, dist.ReduceOp.MAX)
            dist.broadcast(x, 0)
            x.cpu()


def ranks():
    dist.init_process_group()
    rank = dist.get_rank()
    yield f"{rank}-alone", functools.partial(collectives, contextlib.nullcontext)
    yield f"{rank}-fused", functools.partial(collectives, torch.tpu.distributed.spmd_safe)
    dist.destroy_process_group()


def matching(pattern):
    """Names and functions. A name is GROUP-CASE, and `pattern` is searched for in its GROUP."""
    groups = [ranks] if "RANK" in os.environ else [smoke, models, operators, random_programs]
    for group in groups:
        if re.search(pattern, group.__name__):
            yield from ((f"{group.__name__}-{name}", case) for name, case in group())
