"""Quantised checkpoints in vLLM."""

import pytest
import torch
from schemes import SCHEMES, build, with_weights
from serving import servers, small


@pytest.mark.slow
@pytest.mark.parametrize("name", ["W4A16_ASYM", "W8A8", "FP8", "fine-grained-fp8"])
def test_a_checkpoint_is_served(name, tmp_path):
    small.save_tokenizer(tmp_path)
    model = build(vocab_size=257, max_position_embeddings=small.LONGEST, eos_token_id=256)
    reference = SCHEMES[name](model, tmp_path)
    # vLLM leaves the activations as they are.
    reference = with_weights(model, reference, lambda layer: layer.weight)
    cache = "fp8" if name == "FP8" else "auto"
    # vLLM refuses float32 for this format.
    dtype = "bfloat16" if name == "fine-grained-fp8" else "float32"
    arguments = f"--dtype {dtype} --max-num-seqs 2 --max-num-batched-tokens 4"
    arguments += f" --kv-cache-dtype {cache}"
    with servers.serving(tmp_path, tmp_path, arguments) as server:
        choice = server.complete(prompt := list(range(9, 40)), logprobs=0, echo=True)
        assert server.metrics()["cpu_fallbacks"] == 0
    tokens = torch.tensor(prompt + choice["token_ids"])
    scores = reference(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])
    # A float8 has four significant bits, and a bfloat16 eight.
    tolerance = 0.15 if cache == "fp8" else 0.05 if dtype == "bfloat16" else 1e-3
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(
        scores[:, 0].tolist(), abs=tolerance
    )
