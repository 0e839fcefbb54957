"""vLLM on "tpu" against vLLM's own CPU backend, and llama.cpp's server if it is on the PATH.

Each server is started in turn, with an empty cache of programs. It gets bursts of 1, 16 and 64
streamed requests, whose prompts are new and of 16 to 48 tokens, for 64 tokens each. The best of the
bursts of a size counts. Run this in the environment that has the CPU backend: `make bench-serving`.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import pathlib
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator

import aiohttp
import llama_cpp
import numpy as np
import transformers
from huggingface_hub import snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, BURSTS = 64, {1: 3, 16: 2, 64: 2}
SERVE = pathlib.Path(__file__).parents[1] / "tools" / "serve.py"


async def stream(session: aiohttp.ClientSession, url: str, prompt: list[int]) -> list[float]:
    """When the request was sent, and when each part of the answer came."""
    body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    times = [time.perf_counter()]
    async with session.post(f"{url}/v1/completions", json=body | {"stream": True}) as answer:
        answer.raise_for_status()
        times += [
            time.perf_counter() async for line in answer.content if line.startswith(b"data: {")
        ]
    return times


async def burst(url: str, count: int, seed: int) -> tuple[float, list[list[float]]]:
    draw = random.Random(seed * 100 + count)
    prompts = [draw.choices(range(300, 9000), k=draw.randint(16, 48)) for _ in range(count)]
    async with aiohttp.ClientSession() as session:
        start = time.perf_counter()
        times = await asyncio.gather(*(stream(session, url, prompt) for prompt in prompts))
        return count * TOKENS / (time.perf_counter() - start), times


@contextlib.contextmanager
def running(command: list[str], settings: dict[str, str]) -> Iterator[tuple[str, float]]:
    """Gives its address, and the seconds until it was ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, start = f"http://127.0.0.1:{port}", time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(
            [*command, "--port", str(port)],
            env=os.environ | settings,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.2)
            else:
                log.seek(0)
                raise RuntimeError(f"{command} did not start:\n{log.read()[-4000:]}")
            yield url, time.perf_counter() - start
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def measure(name: str, command: list[str], settings: dict[str, str]) -> None:
    with running(command, settings) as (url, ready):
        asyncio.run(burst(url, 2, 0))
        for count, repeats in BURSTS.items():
            rate, times = max(asyncio.run(burst(url, count, 1 + i)) for i in range(repeats))
            first = [each[1] - each[0] for each in times]
            gaps = [b - a for each in times for a, b in itertools.pairwise(each[1:])]
            delays = (
                "{:.0f}, {:.0f}".format(*np.percentile(x, [50, 99]) * 1e3) for x in (first, gaps)
            )
            print(
                f"| {name} | {ready:.0f} | {count} | {rate:.0f} | {' | '.join(delays)} |",
                flush=True,
            )


def vllm(python: str, arguments: str) -> list[str]:
    return [python, str(SERVE), "--model", SMOL, f"--args=--max-num-seqs 64 {arguments}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="that of the official vLLM")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--systems", nargs="+", default=["tpu", "eager", "compiled", "llama.cpp"])
    given = parser.parse_args()
    of_cpu = {
        "TORCH_TPU_PLATFORM": "off",
        "VLLM_TARGET_DEVICE": "cpu",
        # It would leave one core to the server, and it cannot fork.
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "LD_PRELOAD": " ".join(map(str, pathlib.Path(sys.prefix, "lib").glob("libiomp5.so"))),
    }
    print(
        "| Server | Ready, s | Requests | Tokens a second | First token, ms | Between tokens, ms |"
    )
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for dtype, system in itertools.product(given.dtypes, given.systems):
            name, cache = f"{system}, {dtype}", f"{folder}/{system}-{dtype}"
            empty = {"TORCH_TPU_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
            if system == "tpu":
                measure(name, command := vllm(given.python, f"--dtype {dtype}"), empty)
                with running(command, empty) as (_, ready):
                    print(f"| {name}, second start | {ready:.0f} | | | | |", flush=True)
            elif system != "llama.cpp":
                options = f"--dtype {dtype} --kv-cache-memory-bytes 2G --gpu-memory-utilization 0.3"
                options += " --enforce-eager" * (system == "eager")
                settings = of_cpu | empty | {"VLLM_DISABLE_COMPILE_CACHE": "1"}
                measure(name, vllm(sys.executable, options), settings)
            elif shutil.which("llama-server"):
                model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)
                files = snapshot_download(
                    SMOL, allow_patterns=["*.json", "*.txt"], ignore_patterns=["*/*"]
                )
                llama_cpp.write(model, pathlib.Path(cache), str(files))
                options = (
                    f"-m {cache} --host 127.0.0.1 -np 64 -c 16384 -t {os.cpu_count()} --offline"
                )
                measure(name, ["llama-server", *options.split()], {})


if __name__ == "__main__":
    main()
