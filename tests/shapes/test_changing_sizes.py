"""Sizes and indices that change do not recompile. The models are small and random; the counts
do not depend on their width or depth."""

import copy
import pathlib
import random
import warnings
import weakref

import pytest
import tiny_models
import torch
from support import compare, counting, padding, run_python, stop_verifying, to_host
from tiny_models import tokens


def generate(model, ids, count, mask=None, **options):
    mask = torch.ones_like(ids) if mask is None else mask
    inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}
    return model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, **options).cpu()


@pytest.mark.parametrize(
    "architecture, batch, options",
    [
        ("llama", 1, {}),
        ("llama", 1, {"cache_implementation": "static", "disable_compile": True}),
        ("llama", 3, {"mask": (torch.arange(7) >= torch.tensor([[0], [2], [5]])).long()}),
        ("llama", 1, {"num_beams": 3}),
        ("gpt2", 1, {}),
        ("t5", 1, {}),
    ],
    ids=["greedy", "static cache", "left-padded batch", "beam search", "gpt2", "t5"],
)
def test_generate_gives_the_cpus_tokens_with_few_compiles(
    architecture, batch, options, record_property
):
    model, ids = getattr(tiny_models, architecture)().eval(), tokens(batch, 7)
    expected = generate(model, ids, 64, **options)
    model.to("tpu")
    with counting() as cold:
        assert torch.equal(generate(model, ids, 64, **options), expected)
    record_property("programs", cold["programs"])
    assert cold["programs"] <= 40
    with counting() as warm:
        generate(model, ids, 64, **options)
    assert warm["programs"] == 0 and warm["executions"] <= 4 * 64


@pytest.mark.slow
def test_sampling_gives_the_tokens_of_exact_programs(monkeypatch, record_property):
    model, ids = tiny_models.llama().eval().to("tpu"), tokens(2, 5)

    def sample(count):
        torch.manual_seed(3)
        return generate(model, ids, count, do_sample=True, temperature=0.9, top_k=20, top_p=0.9)

    with counting() as grown:
        padded = sample(64)
    record_property("programs", grown["programs"])
    assert grown["programs"] <= 40 and grown["padded_executions"] > 50
    stop_verifying(monkeypatch)
    with padding("off"):
        assert torch.equal(sample(12), padded[:, :17])  # Each exact step is a compile.


@pytest.mark.slow
def test_a_long_generation_compiles_once_per_doubling(unverified):
    model, ids = tiny_models.llama().eval(), tokens(1, 5)
    expected = generate(model, ids, 512)
    generate(model.to("tpu"), ids, 64)
    with counting() as grown:
        assert torch.equal(generate(model, ids, 512), expected)
    assert grown["programs"] <= 12


def test_new_prompt_lengths_stop_compiling(unverified, record_property):
    reference = tiny_models.llama().eval()
    model = copy.deepcopy(reference).to("tpu")
    lengths = random.Random(0).sample(range(2, 129), 30)
    for length in lengths[:10]:
        generate(model, tokens(1, length), 8)
    with counting() as grown:
        for length in lengths[10:]:
            ids = tokens(1, length)
            assert torch.equal(generate(model, ids, 8), generate(reference, ids, 8))
    record_property("programs", grown["programs"])
    assert grown["programs"] <= 6


@pytest.mark.slow
def test_a_second_process_compiles_nothing_for_a_new_prompt_length(tmp_path):
    script = """
        import sys, torch, tiny_models
        model = tiny_models.llama().eval().to("tpu")
        for length in map(int, sys.argv[1:]):
            ids = tiny_models.tokens(1, length).to("tpu")
            model.generate(ids, min_new_tokens=6, max_new_tokens=6).cpu()
        print(torch.tpu.metrics()["compilations"])
    """
    settings = {"TORCH_TPU_CACHE_DIR": tmp_path, "PYTHONPATH": pathlib.Path(__file__).parents[1]}
    assert int(run_python(script, 40, 50, **settings).stdout) > 0
    assert int(run_python(script, 57, **settings).stdout) == 0


@pytest.mark.slow
def test_bert_fine_tunes_on_batches_of_every_length(record_property):
    reference = tiny_models.bert()
    model = copy.deepcopy(reference).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with counting() as grown:
        for step in range(100):
            longest = int(torch.randint(8, 129, ()))
            lengths = torch.randint(4, longest + 1, (8 if step < 99 else 3, 1))
            lengths[0] = longest
            mask = (torch.arange(longest) < lengths).long()
            batch = {"input_ids": tokens(*mask.shape) * mask, "attention_mask": mask}
            batch["labels"] = lengths[:, 0] % 2

            reference.load_state_dict(model.state_dict())
            reference(**batch).loss.backward()
            model(**{name: x.to("tpu") for name, x in batch.items()}).loss.backward()
            torch.testing.assert_close(
                to_host([p.grad for p in model.parameters()]),
                [p.grad for p in reference.parameters()],
            )
            optimizer.step()
            optimizer.zero_grad()
            reference.zero_grad()
    record_property("programs", grown["programs"])
    assert grown["programs"] <= 20


def write_column(x, t):
    x[:, t] = x[:, t] * 2 + t
    return x.sum()


LOOPS = {
    "row": lambda x, t: x[t] * 2,
    "column": write_column,
    "sliding window": lambda x, t: x[:, t : t + 5].mean(1),
    "growing window": lambda x, t: x[: t + 1].sum(0),
    "mask": lambda x, t: x[x < 31 * (t + 1)].sum(),
    "mask of rows": lambda x, t: x[x[:, 0] < 25 * (t + 1)].sum(0),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_compiles_at_most_six_programs(name, record_property):
    def program(device, x):
        return [LOOPS[name](x, t).cpu().to(device) for t in range(20)]

    with counting() as grown:
        compare(program, torch.arange(625.0).view(25, 25))
    record_property("programs", grown["programs"])
    assert grown["programs"] <= 6


def test_sizes_that_stop_changing_end_up_unpadded():
    def step(size):
        assert (torch.ones(size).to("tpu") * 3).sum().item() == 3 * size

    for size in [5, 6] + [7] * 8:
        step(size)
    with counting() as grown:
        for _ in range(3):
            step(7)
    assert (grown["programs"], grown["executions"], grown["padded_executions"]) == (0, 3, 0)


def test_a_padded_axis_is_at_most_twice_its_size_or_128():
    for size in [3, 4, 127, 128, 129, 1000, 257, 255, 70, 5000, 2049, 70_000]:
        held = torch.tpu.memory_allocated()
        x = torch.ones(size, dtype=torch.int8).to("tpu") + 1
        assert size <= torch.tpu.memory_allocated() - held <= max(2 * size, 128)
        del x


def test_the_log_says_what_changed_and_where(monkeypatch, capfd):
    monkeypatch.setenv("TORCH_TPU_LOG_COMPILES", "1")

    def reason(program):
        capfd.readouterr()
        program().cpu()
        (line,) = (line for line in capfd.readouterr().err.splitlines() if "torch_tpu:" in line)
        assert f"Cut at {__file__}:" in line
        return line

    x, y = torch.ones(9, 2).to("tpu"), torch.ones(11, 2).to("tpu")
    assert "a new program, which ends with aten::cos" in reason(lambda: x.tan().cos())
    assert "aten::tan has [11, 2], and had [9, 2]; padding 11 to" in reason(lambda: y.tan().cos())
    changed = reason(lambda: x.tan().sin())
    assert "comes aten::sin" in changed and "nearest program has aten::cos" in changed
    reason(lambda: x[2].tan())
    assert "aten::tan has a view at [4, 0], and had it at [2, 0]" in reason(lambda: x[4].tan())


def test_reporting_a_compile_keeps_no_tensor_alive():
    def compute():
        x = torch.ones(5).to("tpu").sin()
        x.cpu()
        return weakref.ref(x)

    assert compute()() is None


@pytest.mark.filterwarnings("error")
def test_runs_that_settle_do_not_warn(unverified):
    x = torch.ones(3).to("tpu")

    def step(depth):
        y = x
        for _ in range(depth):
            y = y.log1p()
        y.cpu()

    # A first step with many programs, each of which is reached from a line of its own.
    exec("\n".join(f"step({depth})" for depth in range(1, 27)))
    # And a loop whose new programs become ever rarer.
    for number in range(26 * 26):
        step(27 + int(number**0.5))


def test_a_loop_that_keeps_compiling_warns_once(unverified):
    x = torch.ones(3).to("tpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for depth in range(1, 31):
            y = x
            for _ in range(depth):
                y = y.expm1()
            y.cpu()
    (message,) = (str(warning.message) for warning in caught)
    assert __file__ in message and "keeps compiling" in message and "aten::expm1" in message
