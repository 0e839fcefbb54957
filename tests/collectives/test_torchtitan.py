"""torchtitan's own command and debug models, on a made-up text. `make test-titan` runs this."""

import functools
import json
import pathlib
import random
import re
import subprocess

import pytest
import tokenizers
from ranks import free_port, loopback_environment

PYTHON = pathlib.Path(__file__).parents[2] / "build/newest/tests-2.15.0/bin/python"
LENGTH, BATCH, STEPS = 256, 4, 6
MODELS = {
    "llama": {"model": "llama", "attention": "flex"},
    "varlen": {"model": "llama", "attention": "varlen"},
    "experts": {"model": "experts", "attention": "flex"},
}
pytestmark = [pytest.mark.titan, pytest.mark.usefixtures("quick_children")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The text is one batch long, so that a step has the same rows however ranks share them."""
    root, draw = tmp_path_factory.mktemp("titan"), random.Random(0)
    words = {word: i for i, word in enumerate(["<s>", "</s>", *map(str, range(200))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(root / "tokenizer.json"))
    (root / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<s>", "eos_token": "</s>"})
    )
    (corpus := root / "tests/assets/c4_test").mkdir(parents=True)
    lines = (
        {"text": " ".join(draw.choices(list(words)[2:], k=LENGTH // 2 - 1))}
        for _ in range(2 * BATCH)
    )
    (corpus / "data.json").write_text("\n".join(map(json.dumps, lines)))
    return root


def titan(folder, model, ranks, **asked):
    command = f"-m torch.distributed.run --nproc-per-node={ranks} --master-addr=127.0.0.1"
    command += f" --master-port={free_port()} --local-ranks-filter={ranks - 1} --tee=3"
    command += " -m torchtitan.train --module collectives.titan_recipes --config recipe"
    command += f" --output-dir {'outputs' if 'start' in asked else model}"
    usual = {"length": LENGTH, "steps": STEPS, "parallelism": {}, "compiled": False}
    environment = loopback_environment(
        RECIPE=json.dumps(usual | MODELS[model] | asked),
        HF_HUB_OFFLINE="1",
        HF_DATASETS_CACHE=str(folder / "datasets"),
        WANDB_MODE="disabled",
        TORCH_TPU_LOG_COMPILES="1",
        TORCH_TPU_CACHE_DIR=str(folder / "cache"),
        PYTHONUNBUFFERED="1",
    )
    run = subprocess.run(
        [PYTHON, *command.split()],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
        check=False,
    )
    assert run.returncode == 0, run.stdout[-9000:]
    return re.sub(r"\x1b\[[\d;]*m", "", run.stdout)


def train(folder, model, ranks, **asked):
    log = titan(folder, model, ranks, start=str(folder / model / "checkpoint/step-0"), **asked)
    losses = [float(x) for x in re.findall(r"step: +\d+ +loss: +([\d.]+)", log)]
    assert len(losses) == STEPS, log
    return losses, re.split(r"step: +3 ", log)[1]


@functools.cache
def on_one_rank(folder, model):
    titan(folder, model, 1)
    return train(folder, model, 1)[0]


def degrees(**given):
    return {f"{name}_degree": count for name, count in given.items()}


LAYOUTS = {
    "fsdp-tensor": degrees(data_parallel_shard=2, tensor_parallel=2),
    "context-pipeline": degrees(data_parallel_shard=1, context_parallel=2, pipeline_parallel=2)
    | {"num_pp_microbatches": 2},
    "fsdp-tensor-experts": degrees(data_parallel_shard=2, tensor_parallel=2, expert_parallel=2),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", "fsdp-tensor"),
        ("llama", "context-pipeline"),
        ("varlen", "fsdp-tensor"),
        ("experts", "fsdp-tensor-experts"),
        ("experts", "context-pipeline"),
    ],
)
def test_losses_match_one_rank_and_compiling_ends(model, layout, compiled, folder):
    expected = on_one_rank(folder, model)
    losses, after_step_3 = train(folder, model, 4, parallelism=LAYOUTS[layout], compiled=compiled)
    assert losses == pytest.approx(expected, abs=2e-3) and losses[-1] < losses[0]
    # Its exchange between experts reads the counts of tokens, which reach new buckets as it learns.
    late = re.findall(r"torch_tpu: compiled .*", after_step_3)
    assert all("a size changed" in line for line in late) if "experts" in layout else not late, late
