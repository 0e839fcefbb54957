"""What the TPU compiler makes of our programs for v6e-1, beside the same models written in JAX."""

import argparse
import importlib.util
import os
import pathlib
import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any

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


def compare(make: Callable[[], Case]) -> None:
    text, step, arguments, prepare = make()
    theirs = _C.compile_stablehlo(text, TARGET.name)
    job = planning.Job(step, arguments, prepare, ranks=lambda _: 1, progress=False)
    with planning.rehearsing(TARGET, job), tempfile.TemporaryDirectory() as folder:
        runs = planning.rehearse(job).runs
        os.environ["TORCH_TPU_DUMP_DIR"] = folder
        programs = [_C.compile_rehearsed(program, TARGET.name) for program, _ in runs]
        del os.environ["TORCH_TPU_DUMP_DIR"]
        # What a program does not take as an argument is still on the device.
        idle = [resident - _C.describe_rehearsed(i)[0]["arguments"] for i, resident in runs]
        texts = "".join(file.read_text() for file in pathlib.Path(folder).glob("*.mlir"))
    cells = [
        (sum(each["all_flops"] for each in programs) / 1e9, theirs["all_flops"] / 1e9),
        (sum(each["accessed"] for each in programs) / 1e6, theirs["accessed"] / 1e6),
        (
            max(peak(each) + max(rest, 0) for each, rest in zip(programs, idle, strict=True)) / 1e6,
            peak(theirs) / 1e6,
        ),
    ]
    wide = sorted(set(re.findall(r'[if]64> loc\("([^"]*)"', texts)))
    row = [f"{a:.4g} / {b:.4g} = {a / b:.2f}" for a, b in cells]
    print(f"| {make.__name__} | {' | '.join(row)} | {', '.join(wide)} |", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not importlib.util.find_spec("libtpu"):
        print("Leaving out the comparison with JAX, which needs libtpu", file=sys.stderr)
        return
    # The compiler's counts leave out Pallas kernels.
    _C.set_flash_mode(0)
    print("| Ours / JAX | GFLOP | MB accessed | Peak MB | Ops with 64-bit results |")
    for case in (llama, gpt, resnet):
        compare(case)


if __name__ == "__main__":
    main()
