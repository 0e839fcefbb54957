"""What the host spends on a model of 30 layers so narrow that the device has next to nothing to do.

Each way takes its turn in every round, and the times are medians over the rounds.
"""

import copy
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

os.environ["TPU_SKIP_MDS_QUERY"] = "1"

import torch
import transformers

tpu = torch.get_device_module("tpu")
TOKENS, OPS, ROUNDS = 64, 4000, 15


def narrow_model() -> Any:
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=30,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config).eval()


def seconds(action: Callable[[], object]) -> float:
    """Until the host is free again. The device's work is waited for afterwards."""
    start = time.perf_counter()
    action()
    elapsed = time.perf_counter() - start
    tpu.synchronize()
    return elapsed


def generating(model: Any, replays: bool) -> Callable[[], object]:
    def generate() -> object:
        os.environ["TORCH_TPU_CAPTURE_GENERATE"] = str(int(replays))
        ids = torch.arange(1, 9)[None].to(model.device)
        return model.generate(ids, min_new_tokens=TOKENS, max_new_tokens=TOKENS).cpu()

    return generate


def stepping(model: Any, trains: bool) -> tuple[Callable[[], object], Callable[[], object]]:
    """An eager step, up to its launch, and the replay of one."""
    ids = torch.arange(1, 9)[None].to("tpu")
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

    def step() -> object:
        with torch.set_grad_enabled(trains):
            optimizer.zero_grad()
            loss = model(ids, labels=ids, cache=transformers.DynamicCache()).loss
        if trains:
            loss.backward()
            optimizer.step()
        return loss

    def launched() -> object:
        return step(), tpu.current_stream().query()

    launched()
    graph = tpu.TPUGraph()
    with tpu.graph(graph):
        loss = step()
    return launched, lambda: (graph.replay(), loss)


def recording(device: str) -> Callable[[], object]:
    """Too few ops for a cut, and nothing keeps their result, so none is launched."""
    ones = torch.ones(8, 8).to(device)

    def record() -> None:
        x = ones
        for _ in range(OPS // 2):
            x = (x * 0.5).add_(ones)

    return record


def report(title: str, ways: dict[str, Callable[[], object]], units: int = 1) -> None:
    for action in (*ways.values(), *ways.values()):
        seconds(action)
    rounds = [[seconds(action) / units for action in ways.values()] for _ in range(ROUNDS)]
    for i, name in enumerate(ways):
        times, shares = [each[i] for each in rounds], [each[i] / each[0] for each in rounds]
        print(
            f"| {title} | {name} | {1000 * statistics.median(times):.3g} ms | "
            f"{statistics.median(shares):.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    on_cpu = narrow_model()
    placed = copy.deepcopy(on_cpu).to("tpu")
    tokens = {
        "PyTorch's CPU backend": generating(on_cpu, False),
        "recorded": generating(placed, False),
        "replayed": generating(placed, True),
    }
    report("A token of `generate`", tokens, TOKENS)
    for name, is_training in (("A forward pass", False), ("A training step", True)):
        eager, replay = stepping(copy.deepcopy(placed), is_training)
        report(name, {"eager": eager, "replayed": replay})
    report("An op", {"PyTorch's CPU backend": recording("cpu"), "recorded": recording("tpu")}, OPS)
