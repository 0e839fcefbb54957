"""`generate` replays its step where nothing could tell, and otherwise says why not."""

import pytest
import tiny_models
import torch
import transformers
from support import counting
from tiny_models import tokens

from torch_tpu._decoding import positions, replayer

pytestmark = pytest.mark.usefixtures("unverified")
STEPS = 24


@pytest.fixture
def generate(monkeypatch, capfd):
    """Checks a call against one that replays nothing. Gives its count of replays, and its log."""
    replays, replay = [], replayer._Run.replay
    monkeypatch.setattr(
        replayer._Run, "replay", lambda *x: replays.append(replay(*x)) or replays[-1]
    )
    monkeypatch.setenv("TORCH_TPU_LOG_COMPILES", "1")

    def call(model, ids, **options):
        options = {"min_new_tokens": STEPS, "max_new_tokens": STEPS, "do_sample": True, **options}
        outcomes = []
        for setting in "01":
            monkeypatch.setenv("TORCH_TPU_CAPTURE_GENERATE", setting)
            torch.manual_seed(0)
            replays.clear()
            capfd.readouterr()
            output = model.generate(ids.to("tpu"), **options)
            outcomes.append((getattr(output, "sequences", output).cpu(), torch.tpu.get_rng_state()))
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)
        log = [line for line in capfd.readouterr().err.splitlines() if "not captured" in line]
        return sum(each is not None for each in replays), "\n".join(log)

    return call


def placed(model):
    """Large weights make each token depend on those before it."""
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.3)
    return model.eval().to("tpu")


LEFT_PADDED = (torch.arange(7) >= torch.tensor([[0], [3]])).long()


@pytest.mark.parametrize(
    "architecture, mask, options",
    [
        ("llama", LEFT_PADDED, {}),
        ("gpt2", None, {"cache_implementation": "static", "disable_compile": True}),
        ("t5", LEFT_PADDED.flip(1), {}),
    ],
)
def test_steps_are_replayed_and_give_the_same_tokens(generate, architecture, mask, options):
    model = placed(getattr(tiny_models, architecture)())
    masks = {} if mask is None else {"attention_mask": mask.to("tpu")}
    count, log = generate(model, tokens(2, 7), **masks, **options)
    assert not log and count >= STEPS - 5


def test_a_mask_of_ones_that_the_model_makes_is_not_read(generate):
    sizes = {"hidden_size": 16, "ffn_dim": 16, "num_attention_heads": 2, "word_embed_proj_dim": 16}
    config = transformers.OPTConfig(vocab_size=tiny_models.VOCABULARY, num_hidden_layers=1, **sizes)
    count, log = generate(placed(transformers.OPTForCausalLM(config)), tokens(1, 5))
    assert not log and count >= STEPS - 5


def test_a_later_call_checks_one_step_and_sees_what_has_changed(generate):
    model = placed(tiny_models.llama())
    generate(model, tokens(1, 7))
    with counting() as grown:
        assert generate(model, tokens(1, 7))[0] == STEPS - 2
    assert grown["programs"] == 0
    with torch.no_grad():
        model.lm_head.weight.neg_()
    assert generate(model, tokens(1, 11))[0] == STEPS - 2
    model.model.layers[0].self_attn.scaling = 0.7
    assert STEPS - 5 <= generate(model, tokens(1, 7))[0] < STEPS - 2


def test_a_window_that_fills_ends_the_replays_and_new_ones_begin(generate):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=99, num_hidden_layers=1, num_key_value_heads=1, sliding_window=20, **sizes
    )
    model = placed(transformers.MistralForCausalLM(config))
    count, log = generate(model, tokens(1, 5) % 99, min_new_tokens=40, max_new_tokens=40)
    assert not log and 20 <= count < 36


def test_what_could_tell_is_never_replayed(generate, monkeypatch):
    model, ids, calls = placed(tiny_models.llama()), tokens(1, 7), []
    generate(model, ids)

    def reason(**options):
        count, log = generate(model, ids, **options)
        assert count == 0
        return log

    with model.model.norm.register_forward_hook(lambda *_: calls.append(1)):
        assert "LlamaRMSNorm has a hook" in reason() and len(calls) == 2 * STEPS
    assert "its cache is returned" in reason(return_dict_in_generate=True)
    processors = transformers.LogitsProcessorList([lambda ids, scores: scores])
    assert "a callback of your own" in reason(logits_processor=processors)
    llama = transformers.models.llama.modeling_llama
    rotate = llama.rotate_half
    monkeypatch.setattr(llama, "rotate_half", lambda x: rotate(x))
    assert f"it calls code of {__name__}" in reason()


def test_a_step_that_reads_back_is_undone_and_run_as_it_is(generate):
    model = tiny_models.llama()
    model.model.rotary_emb.rope_type = "dynamic"
    count, log = generate(placed(model), tokens(1, 7))
    assert count == 0 and "reads from the device" in log


def horizon_of(function):
    """For a function of a tensor that has 10 and then 11 rows."""
    earlier = []
    for rows in (10, 11):
        with positions.PositionWatch(earlier) as watch:
            function(torch.ones(rows, 3))
        earlier = watch.sizes
    return watch.horizon.obstacle or min(watch.horizon.last, 99)


def test_python_that_depends_on_the_position_bounds_the_replays():
    assert horizon_of(lambda x: x.shape[1] > 2 and x.size(0) > 0) == 99
    assert horizon_of(lambda x: 2 * x.shape[0] + 1 < 30) == 3
    assert horizon_of(lambda x: min(20, x.numel() - x.size(0) * 2)) == 8
    assert horizon_of(lambda x: x[-16:]) == 4
    assert "mod of the position" in horizon_of(lambda x: x.shape[0] % 64)
    assert "split" in horizon_of(lambda x: x.split(64))
    assert horizon_of(lambda x: x.split(2, 1)) == 99
