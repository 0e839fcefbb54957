"""A real language model: SmolLM2-135M, which these tests download."""

import pathlib
import re
import types

import pytest
import tiny_models
import torch
from support import SMOL, counting, run_python
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The future of AI is"
DEMO = pathlib.Path(__file__).parents[2] / "examples" / "generate.py"


def load(device):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, device_map=device)
    return model, AutoTokenizer.from_pretrained(SMOL)(PROMPT, return_tensors="pt").to(device)


@pytest.fixture(scope="module")
def on_device():
    return load("tpu")


def test_float32_gives_the_cpus_tokens_and_logits(on_device, unverified):
    options = {"max_new_tokens": 64, "output_logits": True, "return_dict_in_generate": True}
    reference, inputs = load("cpu")
    expected = reference.generate(**inputs, **options)
    model, inputs = on_device
    actual = model.generate(**inputs, **options)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    logits = torch.stack([step.cpu() for step in actual.logits])
    torch.testing.assert_close(logits, torch.stack(expected.logits), rtol=0, atol=1e-3)


def test_the_demo_compiles_little_for_a_tpu_too_and_nothing_the_second_time(tmp_path, libtpu):
    def demo(**settings):
        child = run_python(DEMO, TORCH_TPU_CACHE_DIR=tmp_path, TORCH_TPU_LOG_COMPILES=1, **settings)
        sizes = [int(lines) for lines in re.findall(r"compiled (\d+) lines", child.stderr)]
        return child.stdout, sizes

    first, sizes = demo(TORCH_TPU_VERIFY="v6e-1")
    assert first.startswith(PROMPT) and "tokens/s" in first
    assert f"compilations: {len(sizes)} " in first and f"verified:     {len(sizes)} " in first
    assert len(sizes) <= 30 and sum(size > 1000 for size in sizes) <= 6

    second, sizes = demo()
    assert sizes == [] and "compilations: 0 " in second
    assert second.partition("platform:")[0] == first.partition("platform:")[0]


@pytest.mark.slow
def test_512_tokens_add_few_compiles(on_device, unverified):
    model, inputs = on_device
    model.generate(**inputs, min_new_tokens=64, max_new_tokens=64)
    with counting() as grown:
        output = model.generate(**inputs, min_new_tokens=512, max_new_tokens=512).cpu()
    assert grown["programs"] <= 12
    reference, inputs = load("cpu")
    assert torch.equal(output, reference.generate(**inputs, min_new_tokens=512, max_new_tokens=512))


def test_checking_for_the_end_late_changes_nothing_that_a_caller_sees(unverified):
    model, prompt = tiny_models.llama().eval().to("tpu"), tiny_models.tokens(2, 4).to("tpu")
    forwards = []
    model.register_forward_hook(lambda *_: forwards.append(1))

    def generate(**options):
        forwards.clear()
        streamed = []
        streamer = types.SimpleNamespace(put=lambda x: streamed.append(x.tolist()), end=list)
        torch.manual_seed(0)
        ends = list(range(0, model.config.vocab_size, 4))
        output = model.generate(
            prompt,
            do_sample=True,
            max_new_tokens=40,
            eos_token_id=ends,
            streamer=streamer,
            **options,
        )
        return output.view(-1).tolist(), streamed, torch.tpu.get_rng_state().tolist(), len(forwards)

    *late, late_steps = generate()
    # The user's own processor must not be called after the end, so this is checked at once.
    *prompt_result, steps = generate(logits_processor=[lambda ids, scores: scores])
    assert late == prompt_result and late_steps == steps + 1
