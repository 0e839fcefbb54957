"""Quantised checkpoints of each library, loaded with device_map="tpu"."""

import gc

import pytest
import torch
from schemes import MODELS, SCHEMES, build, compressed, load
from support import counting

from torch_tpu._planner import models, planning, targets

QUICK = ("torchao-int4", "bnb-nf4", "bnb-int8", "W4A16_ASYM", "fine-grained-fp8-experts", "mxfp4")
each_scheme = pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in SCHEMES]
)
# Where activations are rounded, a difference in the last bit can move one to the next code.
ROUNDS_ACTIVATIONS = ("dynamic", "bnb-int8", "W8A8", "FP8")
# The library's own dequantising rounds these weights to bfloat16.
IS_ROUNDED = ("NVFP4A16", "MXFP4A16", "mxfp4")


def allocated():
    gc.collect()
    return torch.tpu.memory_allocated()


@each_scheme
@torch.no_grad()
def test_a_checkpoint_stays_packed_and_matches_its_weights(name, tmp_path):
    reference = SCHEMES[name](build(**MODELS.get(name, {})), tmp_path)
    tokens, before = torch.randint(3, 64, (1, 20)), allocated()
    model = load(tmp_path, "tpu", dtype=torch.float32)
    actual, expected = model(tokens.to("tpu")).logits.cpu(), reference(tokens).logits
    error = (actual - expected).norm() / expected.norm()
    is_coarse = any(part in name for part in ROUNDS_ACTIVATIONS + IS_ROUNDED)
    print(name, error)
    assert error < (2e-2 if is_coarse else 1e-5)

    def generate(count):
        with counting() as grown:
            model.generate(tokens.to("tpu"), max_new_tokens=count, min_new_tokens=count).cpu()
        return grown["executions"]

    assert generate(6) - generate(3) <= 3
    stored = (tmp_path / "model.safetensors").stat().st_size
    assert allocated() - before <= 1.15 * stored


def test_a_scheme_that_is_expanded_says_so_once(tmp_path):
    reference = compressed("W4A16", build(), tmp_path, num_bits=2)
    model, tokens = load(tmp_path, "tpu"), torch.tensor([[1, 2, 3]])
    with pytest.warns(UserWarning, match=r"codes of 2 bits \(1.05 MB\)") as warned:
        logits = [model(tokens.to("tpu")).logits for _ in range(2)]
    assert sum("packed" in str(each.message) for each in warned) == 1
    torch.testing.assert_close(logits[1].cpu(), reference(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["W4A16", "mxfp4", "bnb-nf4", "torchao-int4"])
def test_a_model_that_has_run_is_saved_as_it_was_loaded(name, tmp_path):
    SCHEMES[name](build(**MODELS.get(name, {})), tmp_path)
    model, tokens = load(tmp_path, "tpu"), torch.tensor([[1, 2, 3]], device="tpu")
    expected = model(tokens).logits
    model.save_pretrained(tmp_path / "again", save_original_format=False)
    torch.testing.assert_close(load(tmp_path / "again", "tpu")(tokens).logits, expected)


@pytest.mark.parametrize(
    "name", [x if x == "W4A16" else pytest.param(x, marks=pytest.mark.slow) for x in SCHEMES]
)
def test_the_planner_counts_the_bytes_of_the_checkpoint(name, tmp_path):
    SCHEMES[name](build(dtype=torch.bfloat16, **MODELS.get(name, {})), tmp_path)
    file = (tmp_path / "model.safetensors").read_bytes()
    header = int.from_bytes(file[:8], "little")
    request = models.Request("small", models.load_config(str(tmp_path)), torch.bfloat16, 1, 16)
    job = request.job(target := targets.find("v6e-1"))
    with planning.dry_run(target, job):
        step = planning.note_step(job)
    assert step.weights == pytest.approx(len(file) - header, rel=0.04)
