"""Sequences one after another in a row, as DataCollatorWithFlattening makes them."""

import copy

import pytest
import torch
import transformers as hf
from support import padding
from torch.testing import assert_close


def build(implementation, **changes):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False}
    kinds = {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 5}
    config = hf.Qwen2Config(**sizes | kinds | changes, initializer_range=0.2)
    reference = hf.AutoModelForCausalLM.from_config(config)
    model = copy.deepcopy(reference).to("tpu")
    model.set_attn_implementation(implementation)
    assert model.config._attn_implementation == implementation
    return model, reference


def flattened(lengths, **options):
    samples = [{"input_ids": torch.randint(64, (n,)).tolist()} for n in lengths]
    batch = hf.DataCollatorWithFlattening(**options)(samples)
    return samples, {name: x.to("tpu") if torch.is_tensor(x) else x for name, x in batch.items()}


@pytest.mark.parametrize(
    ("implementation", "has_starts"),
    [("sdpa", False), ("flash_attention_2", False), ("flash_attention_2", True)],
)
def test_a_flat_batch_matches_its_sequences(implementation, has_starts):
    model, reference = build(implementation)
    samples, batch = flattened([9, 3, 12], return_flash_attn_kwargs=has_starts)
    model(**batch).loss.backward()
    for tokens in (torch.tensor([sample["input_ids"]]) for sample in samples):
        (reference(tokens, labels=tokens).loss * (tokens.numel() - 1) / 21).backward()
    expected = [x.grad for x in reference.parameters()]
    assert_close([x.grad.cpu() for x in model.parameters()], expected, rtol=1e-4, atol=1e-5)


def test_flash_attention_generates_from_a_padded_batch():
    model, reference = build("flash_attention_2", use_cache=True)
    tokens, mask = torch.randint(64, (2, 8)), torch.tensor([[1] * 8, [0] * 3 + [1] * 5])
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    actual = model.generate(tokens.to("tpu"), attention_mask=mask.to("tpu"), **options)
    assert_close(actual.cpu(), reference.generate(tokens, attention_mask=mask, **options))


def test_memory_is_linear(unverified):
    model, _ = build("sdpa")
    _, batch = flattened([512] * 24)
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    with padding("off"):
        model(**batch).loss.backward()
    assert torch.tpu.max_memory_allocated() - before < (512 * 24) ** 2 / 2
