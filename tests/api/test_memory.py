"""The cap on memory, and what says who holds it."""

import pickle

import pytest
import torch
import transformers as hf
from torch.cuda import _memory_viz


@pytest.fixture
def cap():
    def allow(more):
        total = torch.tpu.mem_get_info()[1]
        torch.tpu.set_per_process_memory_fraction((torch.tpu.memory_allocated() + more) / total)

    yield allow
    torch.tpu.set_per_process_memory_fraction(1.0)


def test_a_fraction_caps_results_and_uploads_and_loses_nothing(cap):
    cap(6 << 20)
    assert 0 < torch.tpu.get_per_process_memory_fraction() < 1
    kept = torch.ones(1 << 20).to("tpu")
    with pytest.raises(torch.OutOfMemoryError, match="set_per_process_memory_fraction"):
        torch.ones(1 << 20).to("tpu")
    doubled = kept * 2
    with pytest.raises(torch.OutOfMemoryError, match="set_per_process_memory_fraction"):
        doubled.cpu()
    kept += 0
    torch.tpu.set_per_process_memory_fraction(1.0)
    assert doubled.sum().item() == 2 << 20


def test_an_update_in_place_fits_under_the_cap(cap):
    x = torch.ones(1 << 20).to("tpu")
    cap(1 << 20)
    assert x.add_(1)[0].item() == 2


@pytest.mark.parametrize(("bad", "error"), [(1.5, ValueError), (-1, ValueError), ("1", TypeError)])
def test_a_bad_fraction_is_refused(bad, error):
    with pytest.raises(error, match="fraction"):
        torch.tpu.set_per_process_memory_fraction(bad)


class Hungry(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(700, 600)
        self.register_buffer("table", torch.zeros(500, 600))

    def forward(self, x):
        return (self.layer(x).tanh() + self.table).sum()


def test_the_summary_and_the_snapshot_name_what_holds_memory(tmp_path):
    torch.tpu.memory._record_memory_history(max_entries=1000, clear_history=True)
    model = Hungry().to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(500, 700, device="tpu")).backward()
    optimizer.step()
    loss = model(torch.ones(500, 700, device="tpu"))
    summary = torch.tpu.memory_summary()
    for line in [
        "1.6 MiB  Hungry.layer.weight: float32[600, 700]",
        "1.6 MiB  Hungry.layer.weight.grad: float32[600, 700]",
        "1.6 MiB  exp_avg_sq of Hungry.layer.weight: ",
        "1.1 MiB  Hungry.table: float32[500, 600]",
        "1.1 MiB  kept by autograd, a graph or pending ops: float32[500, 600] from aten::tanh",
    ]:
        assert line in summary, summary
    assert "Hungry" not in torch.tpu.memory_summary(abbreviated=True)
    segments = torch.tpu.memory_snapshot()
    assert sum(each["total_size"] for each in segments) == torch.tpu.memory_allocated()

    del loss
    torch.tpu.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    torch.tpu.memory._record_memory_history(None, clear_history=True)
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    freed = [x for x in snapshot["device_traces"][0] if x["action"] == "free_completed"]
    assert any("aten::tanh" in each["frames"][0]["name"] for each in freed)
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert "Hungry.table" in _memory_viz.memory(snapshot, format_flamegraph=str)
    assert "cudaFree" in _memory_viz.trace(snapshot)
    assert "MemoryViz.js" in _memory_viz.trace_plot(snapshot)


def test_nested_statistics_are_the_flat_ones():
    x = torch.ones(5).to("tpu")
    nested = torch.tpu.memory_stats_as_nested_dict()
    assert nested["allocated_bytes"]["all"]["current"] == torch.tpu.memory_allocated() >= x.nbytes


@pytest.mark.parametrize("kind", ["offloaded", "offloaded_static"])
def test_transformers_offloads_its_cache(kind, unverified):
    config = hf.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
    )
    model, prompt = hf.LlamaForCausalLM(config).eval(), torch.randint(3, 64, (2, 5))
    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options).sequences
    result = model.to("tpu").generate(
        prompt.to("tpu"), cache_implementation=kind, disable_compile=True, **options
    )
    assert result.sequences.tolist() == expected.tolist()
    assert "cpu" in {layer.keys.device.type for layer in result.past_key_values.layers}
