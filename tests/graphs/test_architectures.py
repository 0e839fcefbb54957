"""Every architecture of the sweep that generates does so alike, whether or not it is replayed."""

import pytest
import torch
from transformers.models.auto import modeling_auto

from torch_tpu._cli.compat.models import transformers_models
from torch_tpu._cli.compat.models.subject import Subject
from torch_tpu._decoding import replayer

TOKENS = 18
KINDS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ")
NAMES = sorted(
    {name for kind in KINDS for name in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES")}
    & set(transformers_models.names())
)


def generate(model, inputs):
    torch.manual_seed(0)
    given = {name: x.to(model.device) for name, x in inputs.items() if "decoder_" not in name}
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "num_beams": 1}
    return model.generate(**given, **options, do_sample=True, top_k=0)


def first_that_the_cpu_generates_with(name):
    for make, ways_to_call in transformers_models.attempts(name):
        try:
            model = make()
            choices = list(ways_to_call(model)) if model.can_generate() else []
        except Exception:
            continue
        for inputs in choices:
            try:
                generate(model, inputs)
            except Exception:
                continue
            return Subject(model, inputs)
    pytest.skip("no small model of it generates on the CPU")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_replays_change_nothing(name, monkeypatch, record_property, unverified):
    subject = first_that_the_cpu_generates_with(name)
    model, logits, reasons, replays = subject.model.to("tpu"), [], [], []
    step, replay = replayer.Replayer.__call__, replayer._Run.replay

    def noting(self, **kwargs):
        result = step(self, **kwargs)
        logits.append(result.logits)
        return result

    monkeypatch.setattr(replayer.Replayer, "__call__", noting)
    monkeypatch.setattr(
        replayer._Run, "replay", lambda *x: replays.append(replay(*x)) or replays[-1]
    )
    monkeypatch.setattr(replayer, "explain", lambda model, reason: reasons.append(reason))
    outcomes = []
    for setting in "01":
        monkeypatch.setenv("TORCH_TPU_CAPTURE_GENERATE", setting)
        logits.clear()
        reasons.clear()
        tokens = generate(model, subject.inputs)
        tokens = getattr(tokens, "sequences", tokens)
        outcomes.append((tokens, torch.tpu.get_rng_state(), [x.cpu() for x in logits]))
    record_property("replays", (sum(each is not None for each in replays), reasons))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5, equal_nan=True)
