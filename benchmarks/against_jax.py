"""What the TPU compiler makes of our programs for v6e-1, beside the same models written in JAX."""

import argparse
import importlib.util
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.backend
import jax_models
import torch
import transformers as hf
from workloads import SMOL, gpt_config

from torch_tpu import _C
from torch_tpu._planner import planning, targets

TARGET = targets.find("v6e-1")
Case = tuple[str, Callable[..., Any], tuple[Any, ...], Callable[..., Any] | None]


def llama() -> Case:
    config = hf.AutoConfig.from_pretrained(SMOL)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    @torch.no_grad()
    def step(model: Any, cache: Any, tokens: torch.Tensor) -> Any:
        return model(tokens, cache=cache).logits.argmax(-1)

    arguments = model, hf.StaticCache(config, 1024), torch.ones(8, 1, dtype=torch.long)
    return jax_models.llama_decode(config, 8, 1024), step, arguments, None


def gpt() -> Case:
    config = gpt_config()
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0

    def step(model: Any, optimizer: Any, tokens: torch.Tensor) -> Any:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def prepare(model: Any, tokens: torch.Tensor) -> Any:
        return model, torch.optim.AdamW(model.parameters()), tokens

    arguments = hf.GPT2LMHeadModel(config), torch.ones(16, 128, dtype=torch.long)
    return jax_models.gpt_train(config, 16, 128), step, arguments, prepare


def resnet() -> Case:
    config = hf.ResNetConfig()
    config.num_labels = 1000
    model: Any = hf.ResNetForImageClassification(config)
    arguments = model.bfloat16().eval(), torch.ones(8, 3, 224, 224).bfloat16()
    step = torch.no_grad()(lambda model, images: model(images).logits)
    return jax_models.resnet50(8), step, arguments, None


def peak(figures: dict[str, float]) -> float:
    return planning.held(figures) + figures["temporaries"]


def compile_for_tpu(text: str) -> planning.Figures:
    return _C.compile_stablehlo(text, TARGET.name)


def compile_for_cpu(text: str) -> planning.Figures:
    """Shows work and memory that only one side asks for, but not how a TPU would fuse it."""
    backend = jax.extend.backend.get_backend("cpu")
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    program = backend.compile_and_load(text, backend.devices()[:1], options)
    cost, memory = program.cost_analysis(), program.get_compiled_memory_stats()
    return {
        "all_flops": cost.get("flops", 0),
        "accessed": cost.get("bytes accessed", 0),
        "arguments": memory.argument_size_in_bytes,
        "results": memory.output_size_in_bytes,
        "aliased": memory.alias_size_in_bytes,
        "temporaries": memory.temp_size_in_bytes,
    }


def compare(make: Callable[[], Case], compile_text: Callable[[str], planning.Figures]) -> None:
    their_text, step, arguments, prepare = make()
    job = planning.Job(step, arguments, prepare, ranks=lambda _: 1, progress=False)
    with planning.dry_run(TARGET, job):
        runs = planning.note_step(job).runs
        texts = [_C.noted_stablehlo(program) for program, _ in runs]
        # What a program does not take as an argument is still on the device.
        idle = [resident - _C.describe_noted(i)[0]["arguments"] for i, resident in runs]
    theirs, *programs = map(compile_text, [their_text, *texts])
    cells = [
        (sum(each["all_flops"] for each in programs) / 1e9, theirs["all_flops"] / 1e9),
        (sum(each["accessed"] for each in programs) / 1e6, theirs["accessed"] / 1e6),
        (
            max(peak(each) + max(rest, 0) for each, rest in zip(programs, idle, strict=True)) / 1e6,
            peak(theirs) / 1e6,
        ),
    ]
    wide = set(re.findall(r"-> tensor<([\dx]*)([if]64)>", "".join(texts)))
    largest = max(wide, key=lambda each: math.prod(map(int, each[0].split("x")[:-1])), default=())
    row = [f"{a:.4g} / {b:.4g} = {a / b:.2f}" for a, b in cells]
    print(f"| {make.__name__} | {len(texts)} | {' | '.join(row)} | {''.join(largest)} |")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    jax.config.update("jax_platforms", "cpu")
    compile_text = compile_for_tpu if importlib.util.find_spec("libtpu") else compile_for_cpu
    if compile_text is compile_for_cpu:
        print("libtpu is not installed, so XLA's CPU compiler takes the programs for a TPU")
    # The compiler's counts leave out Pallas kernels.
    _C.set_pallas_mode(0)
    print("| Ours / JAX | Programs | GFLOP | MB accessed | Peak MB | Largest 64-bit array |")
    for case in (llama, gpt, resnet):
        compare(case, compile_text)


if __name__ == "__main__":
    main()
