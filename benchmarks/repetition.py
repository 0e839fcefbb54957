"""What depth, loops and threads cost from an empty cache, each case in a process of its own.

The figures are CPU seconds of the process, so that a busy machine disturbs them little.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Run = Callable[[], Any]


def language_model(layers: int, kind: str = "llama") -> Any:
    import transformers as hf

    config = hf.AutoConfig.for_model(
        kind,
        vocab_size=512,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        pad_token_id=0,
        eos_token_id=None,
    )
    model: Any = hf.AutoModelForCausalLM.from_config(config)
    return model.to("tpu")


def tokens(*shape: int) -> Tensor:
    return torch.randint(3, 512, shape).to("tpu")


def training(model: nn.Module, loss_of: Callable[[], Tensor], steps: int = 3) -> Run:
    optimizer = torch.optim.AdamW(model.parameters())

    def run() -> Tensor:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = loss_of()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return loss

    return run


def generate(layers: int) -> Run:
    model, prompt = language_model(layers).eval(), tokens(2, 16)
    return lambda: model.generate(prompt, max_new_tokens=8, do_sample=False)


def train(layers: int) -> Run:
    model, ids = language_model(layers), tokens(2, 16)
    return training(model, lambda: model(ids, labels=ids, use_cache=False).loss)


def mamba(length: int) -> Run:
    model, ids = language_model(2, "mamba"), tokens(2, length)
    return training(model, lambda: model(ids, labels=ids, use_cache=False).loss, steps=1)


def lstm(length: int) -> Run:
    model, x = nn.LSTM(16, 32).to("tpu"), torch.randn(length, 4, 16).to("tpu")
    return training(model, lambda: model(x)[0].square().mean())


def optimise(count: int) -> Run:
    """Parameters of ten shapes, in no order."""
    draw = random.Random(0)
    weights = [torch.randn(draw.randint(2, 11), 8).to("tpu").requires_grad_() for _ in range(count)]
    for weight in weights:
        weight.grad = torch.randn(weight.shape).to("tpu")
    optimizer = torch.optim.AdamW(weights)

    def run() -> Tensor:
        for _ in range(3):
            optimizer.step()
        return weights[-1]

    return run


def chain(turns: int) -> Run:
    def run() -> Tensor:
        x = torch.arange(8, device="tpu")
        for _ in range(turns):
            x = ((x * 31 + 7) ^ 5) % 65521
        return x

    return run


def returns(length: int) -> Run:
    """The discounted sums of reinforcement learning, written row by row."""
    rewards = torch.randn(length, 8).to("tpu")

    def run() -> Tensor:
        sums = torch.zeros_like(rewards)
        last: Tensor | int = 0
        for i in reversed(range(length)):
            sums[i] = last = rewards[i] + 0.95 * last
        return sums

    return run


def unrepeated(count: int) -> Run:
    """Ops drawn at random, on values drawn at random."""
    draw = random.Random(0)
    ops = (torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.matmul)

    def run() -> Tensor:
        values = [torch.randn(8, 8).to("tpu") for _ in range(4)]
        for _ in range(count):
            values.append(draw.choice(ops)(values[-1], values.pop(draw.randrange(3))))
        return values[-1]

    return run


def evaluate(batches: int) -> Run:
    """The count of hits is read only at the end."""
    model = nn.Sequential(nn.Linear(64, 4096), nn.GELU(), nn.Linear(4096, 10))
    model = model.to("tpu").requires_grad_(False)
    inputs = (torch.randn(512, 64).to("tpu") for _ in range(batches))
    return lambda: sum((model(x).argmax(1) == 3).sum() for x in inputs)


def threads(rounds: int) -> Run:
    """Three threads generate at once, after the same calls were made in turn."""
    model = language_model(2).eval()
    prompts = [torch.randint(3, 512, (1, size)) for size in (20, 33, 47)]

    def answer(prompt: Tensor) -> None:
        model.generate(prompt.to("tpu"), max_new_tokens=8, do_sample=False).cpu()

    for prompt in prompts * 3:
        answer(prompt)

    def run() -> Tensor:
        for _ in range(rounds):
            workers = [threading.Thread(target=answer, args=(each,)) for each in prompts]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
        return torch.zeros(())

    return run


def batching(waves: int) -> Run:
    """Waves of twelve requests through Transformers' continuous batching."""
    import transformers as hf

    model, draw = language_model(2).eval(), random.Random(1)

    def run() -> Tensor:
        with model.continuous_batching_context_manager(
            generation_config=hf.GenerationConfig(eos_token_id=-1, pad_token_id=0),
            continuous_batching_config=hf.ContinuousBatchingConfig(
                num_blocks=32, max_batch_tokens=128
            ),
        ) as manager:
            for _ in range(waves):
                for _ in range(12):
                    prompt = [draw.randrange(3, 512) for _ in range(draw.randint(5, 200))]
                    manager.add_request(prompt, max_new_tokens=draw.randint(4, 30))
                for _ in range(12):
                    manager.get_result()
        return torch.zeros(())

    return run


SIZES: dict[Callable[[int], Run], tuple[int, ...]] = {
    generate: (4, 32),
    train: (4, 32, 128),
    mamba: (64, 512),
    lstm: (25, 500),
    optimise: (200, 2000),
    returns: (100, 1000),
    chain: (100, 5000),
    unrepeated: (2000, 20000),
    evaluate: (30, 300),
    threads: (3,),
    batching: (4, 7),
}
KINDS = {kind.__name__: kind for kind in SIZES}


def counts() -> dict[str, float]:
    from torch_tpu import _C

    return {"programs": _C.metrics()["compilations"], **_C.block_metrics()}


def measure(kind: str, size: int) -> dict[str, float]:
    torch.manual_seed(0)
    run = KINDS[kind](size)
    before, start = counts(), time.process_time()
    run().detach().cpu()
    figures = {"seconds": round(time.process_time() - start, 2)}
    figures |= {name: count - before[name] for name, count in counts().items()}
    return figures | {"mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--size", type=int, help="measures the first kind here, and prints JSON")
    options = parser.parse_args()
    os.environ |= {"TORCH_TPU_CACHE_DIR": "off", "TPU_SKIP_MDS_QUERY": "1"}
    os.environ.setdefault("TORCH_TPU_PLATFORM", "cpu")
    if options.size is not None:
        print(json.dumps(measure(options.kinds[0], options.size)))
        return
    print("| Case | CPU seconds | Programs | Blocks | Launches | Peak MB |\n" + "|---" * 6 + "|")
    for kind in options.kinds:
        for size in SIZES[KINDS[kind]]:
            command = [sys.executable, __file__, "--kinds", kind, "--size", str(size)]
            figures = json.loads(subprocess.check_output(command).splitlines()[-1])
            print(f"| {kind} {size}", *figures.values(), sep=" | ", end=" |\n", flush=True)


if __name__ == "__main__":
    main()
