"""vLLM's server, on a model with experts and a window, and with a cache that is too small."""

import json
import re
import subprocess

import pytest
import small
import torch
from servers import SERVE_PYTHON, assert_greedy, greedy, mixed_jobs, serving

PROMPT = [7, 80, 3, 200, 41]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a model's $(folder)")
    model = small.save("mixtral", folder)
    limits = "--max-num-seqs 4 --max-num-batched-tokens 8 --num-gpu-blocks-override 7"
    with serving(folder, folder, f"--dtype float32 {limits}") as server:
        yield server, model
        assert server.metrics()["compilations"] < 20


def test_greedy_tokens_survive_chunks_shared_prefixes_and_preemption(served):
    server, model = served
    assert_greedy(server, model, mixed_jobs(24), spread=0.02)
    assert server.counter("num_preemptions_total") > 0
    # Under that load, a page is seldom still there when the next request asks for it.
    for _ in range(2):
        assert_greedy(server, model, [(list(range(40)), {"max_tokens": 3})])
    assert server.counter("prefix_cache_hits_total") > 0


def test_the_openai_client_streams_a_chat(served):
    server, _ = served
    script = """if True:
        import openai, sys
        chat = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none").chat.completions
        asked = dict(model=sys.argv[2], messages=[dict(role="user", content="Hi")], temperature=0,
                     max_tokens=9, extra_body=dict(allowed_token_ids=list(range(60))))
        parts = [x.choices[0].delta.content or "" for x in chat.create(**asked, stream=True)]
        assert "".join(parts) == chat.create(**asked).choices[0].message.content
        assert len("".join(parts)) == 9
    """
    subprocess.run([SERVE_PYTHON, "-c", script, server.url, server.name], check=True)


def test_a_seed_gives_the_same_tokens_in_any_company(served):
    server, _ = served
    settings = {
        "temperature": 1,
        "top_p": 0.9,
        "top_k": 50,
        "presence_penalty": 1,
        "max_tokens": 40,
    }
    jobs = [(PROMPT * 8, settings | {"seed": seed}) for seed in range(6)]
    together = server.complete_all(jobs)
    assert [server.complete_all([job], 0)[0] for job in jobs[:3]] == together[:3]
    assert len({tuple(tokens) for tokens in together}) == 6


def test_penalties_biases_and_barred_tokens(served):
    server, model = served
    penalised = server.complete(PROMPT, max_tokens=40, repetition_penalty=1.8)["token_ids"]
    assert (
        penalised == greedy(model, PROMPT, 40, repetition_penalty=1.8) != greedy(model, PROMPT, 40)
    )
    ending = {"logit_bias": {256: 100}, "ignore_eos": False}
    assert server.complete(PROMPT, **ending)["token_ids"] == [256]
    assert server.complete(PROMPT, **ending, min_tokens=3)["token_ids"][3:] == [256]
    biased = {"logit_bias": {64: 100, 65: 60}}
    assert server.complete(PROMPT, **biased, bad_words=["aaa"])["text"] == "aabaabaa"


def test_log_probabilities_of_the_prompt_and_the_answer(served):
    server, model = served
    prompt = PROMPT * 5
    choice = server.complete(prompt, logprobs=3, echo=True, return_tokens_as_token_ids=True)
    tokens = torch.tensor(prompt + choice["token_ids"])
    scores = model(tokens[None]).logits[0, :-1].log_softmax(1).detach()
    given = choice["logprobs"]
    own = scores.gather(1, tokens[1:, None])[:, 0].tolist()
    assert given["token_logprobs"][1:] == pytest.approx(own, abs=1e-3)
    for row, best in zip(scores, given["top_logprobs"][1:], strict=True):
        assert sorted(best.values())[:-4:-1] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


def test_structured_output(served):
    server, _ = served
    pattern = r'\{"n": [1-9][0-9]{2}\}'
    choice = server.complete(
        PROMPT,
        temperature=1,
        max_tokens=30,
        ignore_eos=False,
        structured_outputs={"regex": pattern},
    )
    assert re.fullmatch(pattern, choice["text"]) and json.loads(choice["text"])["n"] >= 100


def test_bad_requests_are_refused_and_a_cancelled_one_is_forgotten(served):
    server, model = served
    for prompt, settings, reason in [
        ([1] * 200, {}, "maximum context length"),
        ([999], {}, "out of vocabulary"),
        (PROMPT, {"logit_bias": {999: 1}}, "out-of-vocab"),
        (PROMPT, {"logprobs": 21}, "greater than max allowed"),
        (PROMPT, {"thinking_token_budget": 1}, "thinking_token_budget"),
    ]:
        answer = server.post(prompt, **settings)
        assert answer.status_code == 400 and reason in answer.text
    with server.post(PROMPT, stream=True, max_tokens=150) as stream:
        next(stream.iter_lines())
    assert_greedy(server, model, mixed_jobs(2))


def test_a_host_with_another_accelerator_is_left_alone(monkeypatch):
    from torch_tpu import _vllm

    assert _vllm.find_platform().endswith("TpuPlatform")
    for accelerator in (None, torch.device("cuda")):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda x=accelerator: x)
        assert _vllm.find_platform() is None
