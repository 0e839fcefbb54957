"""Each of these starts a server of its own."""

import json
import random
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
import small
import torch
import transformers
from servers import assert_greedy, greedy, mixed_jobs, serving
from support import SMOL

SMALL = "--dtype float32 --max-num-seqs 4 --max-num-batched-tokens 16"
NGRAMS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["gemma2", "qwen2_moe"])
def test_two_ranks(kind, tmp_path):
    model = small.save(kind, tmp_path)
    with serving(tmp_path, tmp_path, f"{SMALL} --tensor-parallel-size 2") as server:
        assert_greedy(server, model, mixed_jobs(12))
        assert server.metrics()["collectives"] > 0


def test_speculation_changes_no_token(tmp_path):
    model = small.save("gemma2", tmp_path)
    arguments = f"{SMALL} --speculative-config {shlex.quote(json.dumps(NGRAMS))}"
    with serving(tmp_path, tmp_path, arguments) as server:
        assert_greedy(server, model, mixed_jobs(12))
        # No drafts are made for a request with penalties.
        drawn = {"temperature": 0.3, "seed": 1, "max_tokens": 60, "logprobs": 0}
        plain, undrafted = (server.complete([5, 6], **drawn, presence_penalty=x) for x in (0, 1e-9))
        assert plain["token_ids"] == undrafted["token_ids"]
        scores = (x["logprobs"]["token_logprobs"] for x in (plain, undrafted))
        assert next(scores) == pytest.approx(next(scores), abs=1e-3)
        grammar = {"structured_outputs": {"regex": "(ab){9}c"}, "ignore_eos": False}
        assert server.complete("abab", max_tokens=30, **grammar)["text"] == "ab" * 9 + "c"
        assert server.counter("spec_decode_num_accepted_tokens_total") > 0


def test_a_real_model_and_its_second_start(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    transformers.AutoTokenizer.from_pretrained(SMOL)
    settings = {"TORCH_TPU_CACHE_DIR": str(tmp_path / "cache"), "XLA_FLAGS": ""}
    with serving(SMOL, tmp_path, "--dtype float32", **settings) as server:
        assert_greedy(server, model, mixed_jobs(64, 49152, longest=300), spread=15)
    with serving(SMOL, tmp_path, "--dtype float32", **settings) as server:
        assert server.metrics()["compilations"] == 0


def test_a_soak_loses_no_valid_request(tmp_path):
    model, jobs = small.save("llama", tmp_path), mixed_jobs(100)
    expected = [greedy(model, prompt, settings["max_tokens"]) for prompt, settings in jobs]

    def request(number):
        draw = random.Random(number)
        (prompt, settings), wanted = jobs[which := draw.randrange(100)], expected[which]
        if number % 10 == 0:
            answer = server.post(prompt * small.LONGEST, **settings)
            assert answer.status_code == 400 and "maximum context length" in answer.text
        elif number % 10 == 1:
            with server.post(prompt, stream=True, max_tokens=60) as stream:
                next(stream.iter_lines())
        elif number % 10 == 2:
            drawn = server.complete(
                prompt, **settings, temperature=1, frequency_penalty=1, logprobs=2
            )
            assert len(drawn["token_ids"]) == len(wanted)
        else:
            assert server.complete(prompt, **settings)["token_ids"] == wanted

    arguments = "--dtype float32 --max-num-seqs 16 --num-gpu-blocks-override 24"
    with serving(tmp_path, tmp_path, arguments) as server, ThreadPoolExecutor(32) as pool:
        before, sizes = server.metrics(), []
        for first in range(0, 2000, 500):
            list(pool.map(request, range(first, first + 500)))
            sizes.append(sum(each.memory_info().rss for each in server.processes()) >> 20)
        print("MB:", sizes, "preemptions:", server.counter("num_preemptions_total"))
        assert server.counter("num_preemptions_total") > 100 and sizes[-1] < sizes[0] + 20
        assert server.metrics()["compilations"] == before["compilations"]
