"""`make serve`, and what tests ask of it."""

import contextlib
import os
import pathlib
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import requests
import torch
from support import BUILD, QUICK_CODE

SERVE_PYTHON = BUILD / "serve" / "bin" / "python"


class Server:
    def __init__(self, port, name, process):
        self.url, self.name, self.process = f"http://127.0.0.1:{port}", name, process

    def post(self, prompt, stream=False, **settings):
        body = {"model": self.name, "prompt": prompt, "temperature": 0, "stream": stream}
        body |= {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True} | settings
        return requests.post(f"{self.url}/v1/completions", json=body, stream=stream, timeout=300)

    def complete(self, prompt, **settings):
        answer = self.post(prompt, **settings)
        assert answer.ok, answer.text
        return answer.json()["choices"][0]

    def complete_all(self, jobs, spread=0.2):
        """Each job is a prompt and its settings. They arrive at random times, and give tokens."""

        def run(job):
            time.sleep(random.uniform(0, spread))
            return self.complete(job[0], **job[1])["token_ids"]

        with ThreadPoolExecutor(64) as pool:
            return list(pool.map(run, jobs))

    def metrics(self):
        answer = requests.post(f"{self.url}/collective_rpc", json={"method": "metrics"}, timeout=60)
        return answer.json()["results"][0]

    def counter(self, name):
        lines = requests.get(f"{self.url}/metrics", timeout=60).text.splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith(f"vllm:{name}{{"))

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextlib.contextmanager
def serving(model, folder, arguments, **settings):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log, other_hosts = folder / "server.log", folder / "other_hosts"
    environment = {
        **os.environ,
        "XLA_FLAGS": QUICK_CODE,
        "VLLM_SERVER_DEV_MODE": "1",
        "PYTHONPATH": str(pathlib.Path(__file__).with_name("site")),
        "OTHER_HOSTS": str(other_hosts),
        **settings,
    }
    environment.pop("TORCH_TPU_VERIFY", None)
    # With `-o`, make builds nothing while other tests run.
    command = ["make", "-o", "build/installed", "serve", f"MODEL={model}", f"PORT={port}"]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, f"ARGS={arguments}"],
            cwd=BUILD.parent,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    server = Server(port, str(model), process)
    try:
        deadline = time.monotonic() + 600
        while True:
            assert process.poll() is None and time.monotonic() < deadline, "it did not start"
            with contextlib.suppress(requests.ConnectionError):
                if requests.get(f"{server.url}/health", timeout=60).ok:
                    break
            time.sleep(0.2)
        yield server
        addresses = [x.laddr.ip for each in server.processes() for x in each.net_connections()]
        assert set(addresses) == {"127.0.0.1"} and not other_hosts.exists(), addresses
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text()[-6000:], file=sys.stderr)


def greedy(model, prompt, count, **settings):
    tokens = model.generate(
        torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=None, **settings
    )
    return tokens[0, len(prompt) :].tolist()


def mixed_jobs(count, vocabulary=256, longest=90):
    """Every other prompt starts with a part of the same text."""
    draw = random.Random(count)
    shared = draw.choices(range(vocabulary), k=longest // 2)
    return [
        (
            shared[: draw.randrange(longest // 2) * (i % 2)]
            + draw.choices(range(vocabulary), k=draw.randint(1, longest // 2)),
            {"max_tokens": draw.randint(1, 30)},
        )
        for i in range(count)
    ]


def assert_greedy(server, model, jobs, **options):
    before = server.metrics()
    expected = [greedy(model, prompt, settings["max_tokens"]) for prompt, settings in jobs]
    assert server.complete_all(jobs, **options) == expected
    after = server.metrics()
    assert after["compilations"] == before["compilations"] and after["cpu_fallbacks"] == 0
    assert after["cache_hits_disk"] == before["cache_hits_disk"]
