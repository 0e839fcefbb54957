"""How many programs real models compile as their sizes change, each from an empty cache.

Every scenario also compares its tokens with the CPU's, or for sampling with those of a run that
pads nothing.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from workloads import PROMPT, SMOL

Generate = Callable[..., list[list[int]]]
# For each line of the report, a label and what gives the tokens to compare.
Steps = list[tuple[str, Callable[[], object]]]


def load(name: str, device: str, family: Any = AutoModelForCausalLM) -> Generate:
    model = family.from_pretrained(name, dtype=torch.float32, device_map=device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def generate(prompts: list[str], count: int, **options: Any) -> Any:
        inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(device)
        torch.manual_seed(0)
        return model.generate(
            **inputs, min_new_tokens=count, max_new_tokens=count, **options
        ).tolist()

    return generate


def prompts_of(generate: Generate, lengths: list[int]) -> Callable[[], object]:
    return lambda: [generate([" the" * length], 4) for length in lengths]


def steps_of(scenario: str, device: str) -> Steps:
    if scenario == "t5":
        t5 = load("google-t5/t5-small", device, AutoModelForSeq2SeqLM)
        return [("T5-small", lambda: t5([f"translate English to German: {PROMPT}"], 64))]
    generate = load("openai-community/gpt2" if scenario == "gpt2" else SMOL, device)
    lengths = random.Random(0).sample(range(2, 129), 30)
    batch = [PROMPT, "Hello", "Once upon a time, in a land far from here,"]
    sampling = {"do_sample": True, "temperature": 0.9, "top_k": 20, "top_p": 0.9}
    steps: dict[str, Steps] = {
        "greedy": [
            ("greedy, 64 tokens", lambda: generate([PROMPT], 64)),
            ("then 512 tokens", lambda: generate([PROMPT], 512)),
        ],
        "batch": [("left-padded batch", lambda: generate(batch, 64))],
        "sampling": [("sampling", lambda: generate([PROMPT], 64, **sampling))],
        "beams": [("beam search", lambda: generate([PROMPT], 64, num_beams=3))],
        "gpt2": [("GPT-2", lambda: generate([PROMPT], 64))],
        "prompts": [
            ("10 prompt lengths", prompts_of(generate, lengths[:10])),
            ("then 20 more", prompts_of(generate, lengths[10:])),
        ],
        "new-length": [("a new one, new process", prompts_of(generate, [101]))],
    }
    return steps[scenario]


def run_here(scenario: str, device: str) -> None:
    for label, step in steps_of(scenario, device):
        before = torch.tpu.metrics()
        tokens = step()
        grown = {name: value - before[name] for name, value in torch.tpu.metrics().items()}
        print(json.dumps([label, grown, tokens]))


def run_in_child(scenario: str, device: str, **settings: str) -> list[Any]:
    command = [sys.executable, __file__, scenario, "--child", device]
    environment = {**os.environ, "TORCH_TPU_FALLBACK": "error", **settings}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def report(scenario: str, cache: str) -> None:
    if scenario == "sampling":
        expected = run_in_child(scenario, "tpu", TORCH_TPU_PADDING="0", TORCH_TPU_CACHE_DIR="off")
    else:
        expected = run_in_child(scenario, "cpu")
    actual = run_in_child(scenario, "tpu", TORCH_TPU_CACHE_DIR=cache)
    for (label, grown, tokens), (_, _, wanted) in zip(actual, expected, strict=True):
        figures = f"{grown['compilations']:9}{grown['compile_seconds']:9.0f}"
        print(f"{label:24}{figures}  {'equal' if tokens == wanted else 'DIFFERENT'}", flush=True)


def main() -> None:
    scenarios = ["greedy", "batch", "beams", "gpt2", "t5", "prompts", "sampling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=scenarios, help=", ".join(scenarios))
    parser.add_argument("--child", metavar="DEVICE", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run_here(options.scenarios[0], options.child)
        return
    if unknown := set(options.scenarios) - set(scenarios):
        parser.error(f"expected some of {', '.join(scenarios)}, but got {', '.join(unknown)}")
    print(f"{'':24}{'compiles':>9}{'seconds':>9}  tokens")
    for scenario in options.scenarios:
        with tempfile.TemporaryDirectory() as cache:
            report(scenario, cache)
            if scenario == "prompts":
                report("new-length", cache)


if __name__ == "__main__":
    main()
