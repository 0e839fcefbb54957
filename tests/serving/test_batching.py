"""Transformers' continuous batching."""

import copy
import random

import pytest
import torch
import transformers
from support import assert_settled, counting, programs_built

SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "max_position_embeddings": 48,
}
GREEDY = transformers.GenerationConfig(eos_token_id=-1, pad_token_id=0, max_new_tokens=6)


def build(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def prompts(count, longest, seed=0):
    draw = random.Random(seed)
    return [draw.choices(range(3, 128), k=draw.randint(1, longest)) for _ in range(count)]


def expected(model, inputs):
    return [model.generate(torch.tensor([x]), GREEDY)[0, len(x) :].tolist() for x in inputs]


def test_waves_of_requests_match_the_cpu_and_settle():
    """Gemma 2 has soft caps, and a window in every other layer."""
    model, counts = build("gemma2", sliding_window=7, attn_logit_softcapping=1.0), []
    config = transformers.ContinuousBatchingConfig(num_blocks=40, page_size=8, max_batch_tokens=8)
    moved = copy.deepcopy(model).to("tpu")
    with moved.continuous_batching_context_manager(
        GREEDY, continuous_batching_config=config
    ) as manager:
        for wave in range(3):
            inputs = prompts(5, 40, wave)
            with counting() as grown:
                names = manager.add_requests(inputs, max_new_tokens=6)
                results = {
                    x.request_id: x for x in (manager.get_result(timeout=120) for _ in names)
                }
            assert [results[x].generated_tokens for x in names] == expected(model, inputs)
            counts.append(programs_built())
    assert_settled(counts, after_step=1)
    assert grown["programs"] == 0 and grown["executions"] <= manager.current_batch


@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gpt_oss", "diffllama"))]
)
def test_generate_batch_with_its_defaults_and_past_the_positions_of_the_model(kind):
    model, inputs = build(kind, num_local_experts=4), [[5] * 300, *prompts(2, 9)]
    wanted = expected(model, inputs)
    # The attention of the last cannot be paged, so Transformers' own path would fill the memory.
    config = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=512)
    model.set_attn_implementation("flash_attention_2" if kind == "llama" else "eager")
    results = model.to("tpu").generate_batch(
        inputs, GREEDY, config if kind == "diffllama" else None, warmup=False
    )
    assert [x.generated_tokens for x in results.values()] == wanted


@pytest.mark.slow
def test_sampling_forks_and_log_probabilities():
    model = build("llama")
    settings = transformers.GenerationConfig(
        **GREEDY.to_diff_dict(), do_sample=True, top_k=5, temperature=0.7, num_return_sequences=2
    )
    config = transformers.ContinuousBatchingConfig(page_size=8, return_logprobs=True)
    prompt = prompts(1, 30)[0]
    results = (
        copy.deepcopy(model).to("tpu").generate_batch([prompt], settings, config, warmup=False)
    )
    assert len(results) == 2
    for result in results.values():
        tokens = torch.tensor(prompt + result.generated_tokens)
        logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1] / 0.7
        logits[logits < logits.topk(5).values[:, -1:]] = -torch.inf
        wanted = logits.log_softmax(1).gather(1, tokens[len(prompt) :, None])[:, 0]
        torch.testing.assert_close(torch.tensor(result.logprobs), wanted, atol=1e-3, rtol=0)
