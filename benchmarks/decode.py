"""Time per generated token: device "tpu" with a growing and a static cache, and PyTorch's CPU.

The systems take turns, so that a machine whose speed drifts treats them alike.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def generator(options: argparse.Namespace, device: str, **extra: Any) -> Callable[[], object]:
    dtype = getattr(torch, options.dtype)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, device_map=device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    inputs = tokenizer("The future of AI is", return_tensors="pt").to(device)
    length = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}
    return lambda: model.generate(**inputs, **length, **extra).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    systems = {
        "tpu": generator(options, "tpu"),
        "tpu, static cache": generator(
            options, "tpu", cache_implementation="static", disable_compile=True
        ),
        "PyTorch CPU eager": generator(options, "cpu"),
    }
    times: dict[str, list[float]] = {name: [] for name in systems}
    for _ in range(options.rounds + 2):
        for name, generate in systems.items():
            start = time.perf_counter()
            generate()
            times[name].append((time.perf_counter() - start) / options.tokens * 1000)

    print(f"platform {torch.tpu.platform()}, {options.dtype}, ms per token")
    print(f"{'':20}{'median':>8}{'min':>8}{'max':>8}{'first call':>12}")
    for name, (first, _, *warm) in times.items():
        figures = (statistics.median(warm), min(warm), max(warm))
        print(f"{name:20}{''.join(f'{figure:8.1f}' for figure in figures)}{first:12.1f}")


if __name__ == "__main__":
    main()
