"""Transformers' continuous batching on "tpu" and on the CPU, with its default settings.

Each gets waves of 16 new prompts, for 32 tokens each, and the last wave counts. The server needs
the packages of `make bench-serving`.
"""

import concurrent.futures
import functools
import json
import random
import sys
import time
import urllib.request
from collections.abc import Callable
from typing import Any

import torch
import transformers
from serving import SMOL, running

REQUESTS, TOKENS, WAVES = 16, 32, 3


def rate(complete: Callable[[list[str]], int]) -> float:
    draw = random.Random(0)
    for _ in range(WAVES):
        prompts = [f"Write a long story about {draw.getrandbits(64)}." for _ in range(REQUESTS)]
        start = time.perf_counter()
        tokens_a_second = complete(prompts) / (time.perf_counter() - start)
    return tokens_a_second


def in_process(device: str) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    model.to(device)
    config = transformers.GenerationConfig(max_new_tokens=TOKENS, eos_token_id=-1)

    def complete(prompts: list[str]) -> int:
        answers = model.generate_batch(tokenizer(prompts).input_ids, config, progress_bar=False)
        return sum(len(x.generated_tokens) for x in answers.values())

    return rate(complete)


def ask(url: str, prompt: str) -> int:
    body = {"model": SMOL, "messages": [{"role": "user", "content": prompt}], "max_tokens": TOKENS}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as answer:
        return int(json.load(answer)["usage"]["completion_tokens"])


def served(device: str) -> float:
    command = f"-m transformers.cli.transformers serve {SMOL} --continuous-batching"
    command += f" --device {device} --dtype float32 --host 127.0.0.1"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with (
        running([sys.executable, *command.split()], offline) as (url, _),
        concurrent.futures.ThreadPoolExecutor(REQUESTS) as pool,
    ):
        return rate(lambda prompts: sum(pool.map(functools.partial(ask, url), prompts)))


if __name__ == "__main__":
    print('| Tokens a second | "tpu" | "cpu" |\n|---|---|---|')
    for name, measure in {"generate_batch": in_process, "transformers serve": served}.items():
        print(f"| `{name}` | {measure('tpu'):.0f} | {measure('cpu'):.0f} |", flush=True)
