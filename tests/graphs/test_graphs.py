"""Capture and replay, as they go on CUDA."""

import copy
import threading

import pytest
import tiny_models
import torch
import torch.nn.functional as F
from support import EXACT, counting, to_host
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("unverified")


def captured(function):
    graph = torch.tpu.TPUGraph()
    with torch.tpu.graph(graph):
        result = function()
    return graph, result


def test_a_capture_runs_nothing_and_a_replay_sees_what_was_changed_in_place():
    x, total = torch.empty(2, 3, device="tpu"), torch.zeros(3, device="tpu")
    weight = torch.ones(3, device="tpu")
    with counting() as grown:
        graph, y = captured(lambda: (total.add_(x[1]), (x * weight).t())[1])
    assert grown["executions"] == 0 and total.tolist() == [0, 0, 0]
    kept = []
    for step in (1, 2, 3):
        x.view(-1).copy_(torch.arange(6.0) * step)
        weight[0] += 1
        graph.replay()
        kept.append(y.clone())
        assert y.tolist() == (x.cpu() * weight.cpu()).t().tolist()
    assert total.tolist() == [18, 24, 30] and kept[0][0].tolist() == [0, 6]
    with counting() as grown:
        graph.replay()
    assert (grown["executions"], grown["programs"], grown["bytes_to_host"]) == (1, 0, 0)


# Newer torch demands the flag of every accelerator, as it always has of CUDA.
FUSED = {"fused": True, "capturable": torch.__version__ >= "2.15"}


@pytest.mark.parametrize("options", [{"capturable": True}, FUSED])
def test_a_training_step_of_a_language_model(options):
    batches = [tiny_models.tokens(2, 9).to("tpu") for _ in range(4)]
    ids, mask = batches[0].clone(), (torch.arange(9) < torch.tensor([[9], [6]])).to("tpu")

    def train(is_graphed):
        torch.manual_seed(0)
        model = tiny_models.gpt2(dropout=0.1).train().to("tpu")
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, **options)

        def step():
            optimizer.zero_grad()
            loss = model(ids, attention_mask=mask, labels=ids, use_cache=False).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            return loss

        ids.copy_(batches[0])
        losses = [step().item()]
        graph, loss = captured(step) if is_graphed else (None, None)
        for batch in batches[1:]:
            ids.copy_(batch)
            graph.replay() if graph else (loss := step())
            losses.append(loss.item())
        return losses, torch.tpu.get_rng_state()

    torch.testing.assert_close(train(True), train(False), rtol=1e-4, atol=1e-4)


def test_an_optimiser_that_counts_on_the_host_is_refused():
    weight = nn.Parameter(torch.ones(2, device="tpu"))
    weight.grad = torch.ones_like(weight)
    with pytest.raises(RuntimeError, match="Adam but param_groups' capturable is False"):
        captured(torch.optim.Adam([weight]).step)
    captured(torch.optim.SGD([weight], 0.25).step)[0].replay()
    assert weight.tolist() == [0.75, 0.75]


def test_replays_draw_what_eager_steps_would_also_when_they_recompute():
    x, own = torch.ones(64, device="tpu", requires_grad=True), torch.Generator("tpu")

    def step():
        y = checkpoint(F.dropout, x, use_reentrant=False)
        y = checkpoint(lambda y: F.dropout(y).sin(), y, use_reentrant=False)
        return y, torch.autograd.grad(y.sum(), x)[0], torch.rand(3, generator=own, device="tpu")

    def draws(run):
        torch.manual_seed(7)
        own.manual_seed(8)
        return [to_host(run()) for _ in range(3)], torch.tpu.get_rng_state()

    state = torch.tpu.get_rng_state()
    graph, results = captured(step)
    assert torch.equal(torch.tpu.get_rng_state(), state)
    torch.testing.assert_close(draws(lambda: graph.replay() or results), draws(step), **EXACT)


READS = {
    "item": lambda x: x.sum().item(),
    "print": lambda x: repr(x),
    "nonzero": lambda x: x.nonzero(),
    "synchronize": lambda x: torch.tpu.synchronize(),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_raises_names_its_line_and_leaves_nothing_behind(name):
    x, graph = torch.ones(3, device="tpu"), torch.tpu.TPUGraph()
    place = f"test_graphs.py:{READS[name].__code__.co_firstlineno} .*being captured"
    with pytest.raises(RuntimeError, match=place), torch.tpu.graph(graph):
        READS[name](x.mul_(2))
    assert not torch.tpu.is_current_stream_capturing() and x.tolist() == [1, 1, 1]
    with torch.tpu.graph(graph):
        assert torch.tpu.is_current_stream_capturing()
        x += 1
    graph.replay()
    assert x.tolist() == [2, 2, 2]


def test_misuse_is_refused(tmp_path):
    x, graph = torch.ones(3, device="tpu"), torch.tpu.TPUGraph()
    with pytest.raises(RuntimeError, match="replay needs a graph that has been captured"):
        graph.replay()
    with pytest.raises(RuntimeError, match="needs a capture_begin"):
        graph.capture_end()
    with pytest.raises(RuntimeError, match="inside another capture"):
        captured(lambda: captured(x.sin))
    with pytest.raises(RuntimeError, match="cannot be resized"):
        captured(lambda: x.resize_(9))
    graph, _ = captured(x.sin)
    with pytest.raises(RuntimeError, match="captured already"):
        graph.capture_begin()
    with pytest.raises(RuntimeError, match="while another is being captured"):
        captured(graph.replay)
    graph.debug_dump(tmp_path / "graph.txt")
    assert "aten::sin" in (tmp_path / "graph.txt").read_text()
    x.resize_(9)
    with pytest.raises(RuntimeError, match="had 12 bytes when it was captured, and has 36"):
        graph.replay()


def test_a_replay_that_fails_a_check_updates_nothing():
    table, index = torch.arange(4.0).to("tpu"), torch.zeros(1, dtype=torch.long, device="tpu")
    total = torch.zeros(1, device="tpu")
    graph, picked = captured(lambda: (total.add_(table[index] + 1), table[index])[1])
    index.fill_(9)
    graph.replay()
    with pytest.raises(IndexError):
        picked.cpu()
    index.fill_(2)
    graph.replay()
    assert (picked.item(), total.item()) == (2, 3)


def test_other_threads_go_on_during_a_capture():
    x, seen = torch.ones(2, device="tpu"), []

    def body():
        thread = threading.Thread(target=lambda: seen.append((x * 5).tolist()))
        x.add_(1)
        thread.start()
        thread.join()

    captured(body)[0].replay()
    assert seen == [[5, 5]] and x.tolist() == [2, 2]


def test_a_compiled_function_may_be_captured(fresh_dynamo):
    x, compiled = torch.ones(3, device="tpu"), torch.compile(lambda x: x.cumsum(0) * 2)
    compiled(x)
    graph, y = captured(lambda: compiled(x) + 1)
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [5, 9, 13]


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this torch has none")
def test_the_accelerators_graph():
    x, graph, stream = torch.zeros(2, device="tpu"), torch.accelerator.Graph(), torch.Stream()
    with stream, graph:
        assert stream.is_capturing()
        x += 1
    graph.replay()
    graph.replay()
    assert x.tolist() == [2, 2] and len(graph.pool()) == 2 and not stream.is_capturing()


def test_graphed_callables_train_as_the_plain_ones_do():
    plain = nn.Sequential(
        nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout()), nn.Linear(6, 2)
    ).to("tpu")
    graphed, batches = copy.deepcopy(plain), torch.randn(3, 5, 4).to("tpu")
    samples = [torch.randn(5, n, device="tpu") for n in (4, 6, 2)]
    *_, loss = torch.tpu.make_graphed_callables(
        (*graphed, F.mse_loss),
        (
            (samples[0],),
            (samples[1].requires_grad_(),),
            (samples[2].requires_grad_(), samples[2].detach()),
        ),
        num_warmup_iters=0,
    )

    def train(model, loss_of):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in batches:
            optimizer.zero_grad()
            loss_of(model(x), x[:, :2]).backward()
            optimizer.step()
        return to_host([*model.state_dict().values(), model[0].eval()(batches[0, :2])])

    torch.testing.assert_close(train(graphed, loss), train(plain, F.mse_loss))
    with pytest.raises(RuntimeError, match="as its samples were"):
        graphed[1](batches)


def test_a_pool_that_is_written_and_read_in_turns_is_never_copied():
    pool, index = torch.ones(1 << 14, 256).to("tpu"), torch.arange(4).to("tpu")
    with torch.tpu.graph(graph := torch.tpu.TPUGraph()):
        for turn in range(3):
            pool[index + turn + 1] = pool[index + turn] * 2
    graph.instantiate()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    with counting() as grown:
        graph.replay()
    assert torch.tpu.max_memory_allocated() - before < pool.nbytes / 8 and grown["programs"] == 0
    assert pool[:8, 0].tolist() == [1, 2, 4, 8, 8, 8, 8, 1]
