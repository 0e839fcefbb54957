"""An error in the data acts as it does on the CPU, only later."""

import concurrent.futures
import contextlib
import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from support import compare, counting, run_python
from torch import nn
from torch.utils.checkpoint import checkpoint


def indices(*values):
    return torch.tensor(values).to("tpu")


def count_errors():
    for count in range(20):
        try:
            torch.tpu.synchronize()
        except (RuntimeError, IndexError):
            continue
        return count
    raise AssertionError("the errors do not end")


@pytest.fixture
def table():
    return torch.arange(10.0).to("tpu")


def test_an_error_is_raised_once_by_the_first_read(table):
    table[indices(99)]
    unrelated = table + 1
    with pytest.raises(IndexError, match="aten::index"):
        unrelated.cpu()
    assert unrelated[0].item() == 1 and count_errors() == 0


def test_the_read_that_launches_an_error_leaves_it_to_its_own_tensor(table):
    spoiled, unrelated = table[indices(99)], table + 1
    assert unrelated[0].item() == 1
    with pytest.raises(IndexError):
        unrelated.cpu()
    assert spoiled.shape == (1,) and count_errors() == 0


def test_each_error_is_raised_but_not_its_consequences(table):
    table[table[indices(99)].long() + 99]
    indices(1) // indices(0)
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.tpu.synchronize()
    assert count_errors() == 0


def test_a_bad_index_can_be_caught_as_the_cpu_raises_it(table):
    with pytest.raises(RuntimeError, match="out of bounds"):
        table.gather(0, indices(99)).cpu()


def test_what_came_from_an_error_raises_until_it_is_overwritten(table):
    spoiled = table[indices(99, 1)]
    derived = [spoiled * 2, F.pad(spoiled, (1, 1)), spoiled.clone(), spoiled.to(torch.int32)]
    for x in (spoiled, *derived, spoiled[1]):
        with pytest.raises(IndexError):
            x.cpu()
    assert spoiled.copy_(table[indices(2, 3)]).tolist() == [2, 3]
    assert derived[0].fill_(1).tolist() == [1, 1] and count_errors() == 0


def test_one_bad_index_among_many_spoils_no_other_result(table):
    results = [table[indices(99 if i == 80 else i % 10)] for i in range(200)]
    with pytest.raises(IndexError):
        results.pop(80).cpu()
    assert [x.item() for x in results] == [i % 10 for i in range(200) if i != 80]


UPDATES = {
    "add_": lambda x, i: x.add_(x.flip(0)[i].sum()),
    "copy_": lambda x, i: x.copy_(x[i].sum(0)),
    "out=": lambda x, i: torch.index_select(x + 1, 0, i.repeat(2), out=x),
    "index_put_": lambda x, i: x.index_put_((i,), x[:2] + 1),
    "index_add_ to a view": lambda x, i: x.t()[1:].index_add_(1, i, torch.ones_like(x[:2, :2])),
    "a row": lambda x, i: x.__setitem__(2, x[i][1] * 3),
    "_foreach_": lambda x, i: torch._foreach_add_([x], [x[i][0]]),
}


@pytest.mark.parametrize("cuts", [False, True])
@pytest.mark.parametrize("name", UPDATES)
def test_an_update_that_depends_on_an_error_is_dropped(name, cuts):
    def program(device, x):
        x = x + 1
        for index in ([0, 1], [3, 99], [2, 3]):
            index = torch.tensor(index).to(device)
            with contextlib.suppress(IndexError, RuntimeError):
                before = x.clone() if device == "cpu" else None
                try:
                    UPDATES[name](x, index)
                except (IndexError, RuntimeError):
                    x.copy_(before)  # The CPU may have got as far as the first index.
                x.sum().item()
            if cuts:
                torch.tpu.synchronize()
        return x

    compare(program, torch.arange(12.0).view(4, 3))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_sum_loses_only_its_bad_term(table, mode):
    with mode():
        total, rows = torch.zeros(1, device="tpu"), torch.zeros(3, device="tpu")
        for turn, index in enumerate([1, 99, 4]):
            term = table[indices(index)]
            total += term
            rows[turn] = term[0]
        assert count_errors() == 1
        assert (total.tolist(), rows.tolist()) == ([5], [1, 0, 4])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(5, 8), nn.BatchNorm1d(8)
        self.head, self.other = nn.Linear(8, 4), nn.Linear(2, 1)

    def forward(self, tokens, labels, smooth=False):
        logits = self.head(self.norm(self.embedding(tokens)))
        # This part depends on nothing that can fail.
        rest = self.other(torch.ones(2, device=tokens.device)).square().sum()
        if smooth:
            chosen = torch.zeros_like(logits).scatter_(1, labels[:, None], 1)
            return rest - (chosen * logits.log_softmax(1)).sum()
        return F.cross_entropy(logits, labels) + rest


GOOD, BAD_LABEL, BAD_TOKEN = ([0, 1, 2], [1, 2, 3]), ([4, 1, 2], [1, 7, 3]), ([9, 1, 2], [1, 2, 3])
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, dampening=0.5),
    "decay": lambda weights: torch.optim.SGD(weights, 0.1, weight_decay=0.1, foreach=False),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, eps=1e-2, weight_decay=0.1),
    "fused": lambda weights: torch.optim.AdamW(weights, 0.1, eps=1e-2, fused=True),
}


def train(device, model, batches, make=OPTIMIZERS["sgd"], **options):
    optimizer, skipped = make(model.parameters()), 0
    forward = torch.compile(model) if options.get("compiled") and device != "cpu" else model

    def evaluate(batch):
        optimizer.zero_grad(set_to_none=not options.get("keeps_gradients"))
        loss = forward(*(torch.tensor(x).to(device) for x in batch), options.get("smooth", False))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        return loss

    for batch in batches:
        try:
            if options.get("closure"):
                loss = optimizer.step(lambda batch=batch: evaluate(batch))
            else:
                loss = evaluate(batch)
                optimizer.step()
            if not options.get("unread"):
                loss.item()
        except (IndexError, RuntimeError):
            skipped += 1
    assert skipped + count_errors() == sum(batch is not GOOD for batch in batches)
    statistics = [] if options.get("compiled") else [model.norm.running_mean]
    return [*model.parameters(), *statistics]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_loop_that_catches_errors_trains_as_on_the_cpu(name):
    batches = [BAD_LABEL, GOOD, BAD_TOKEN, GOOD, BAD_LABEL, GOOD]
    compare(lambda device, model: train(device, model, batches, OPTIMIZERS[name]), Network())


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize(
    "options", ["unread", "closure", "compiled", "keeps_gradients unread", "smooth unread"]
)
def test_other_loops_do_too(options):
    batches, options = (
        [GOOD, BAD_LABEL, GOOD, BAD_TOKEN, GOOD],
        dict.fromkeys(options.split(), True),
    )
    compare(lambda device, model: train(device, model, batches, **options), Network())


def test_a_bad_batch_adds_nothing_to_accumulated_gradients():
    def program(device, model):
        for batch in (BAD_LABEL, GOOD, BAD_TOKEN, GOOD):
            with contextlib.suppress(IndexError):
                loss = model(*(torch.tensor(x).to(device) for x in batch))
                loss.backward()
                loss.item()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return list(model.parameters())

    compare(program, Network())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_mistake_is_one_error(reentrant):
    x = torch.ones(3, device="tpu", requires_grad=True)
    checkpoint(lambda x: x[indices(99)].exp(), x, use_reentrant=reentrant).backward(x[:1].detach())
    torch.func.grad(lambda x: x[indices(99)].sum())(x)
    assert count_errors() == 2


def test_an_unread_loss_cannot_ruin_the_weights():
    weights = torch.tensor([0.5, 0.5], device="tpu", requires_grad=True)
    for gradient in (None, torch.ones((), device="tpu")):
        F.binary_cross_entropy(weights * 3, torch.ones(2, device="tpu")).backward(gradient)
        with torch.no_grad():
            weights -= weights.grad
        with pytest.raises(RuntimeError, match="probabilities"):
            weights.tolist()
        weights.grad = None
        assert weights.tolist() == [0.5, 0.5] and count_errors() == 0


def test_guarding_adds_no_programs_and_no_reads():
    model = Network().to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        for _ in range(4):
            model(*(torch.tensor(x).to("tpu") for x in GOOD)).backward()
        optimizer.step()

    step()
    with counting() as second:
        step()
    with counting() as later:
        for _ in range(3):
            step()
    # That is the optimiser's, which now has its state.
    assert (second["programs"], later["programs"]) == (1, 0)
    assert later["executions"] == 15 and later["bytes_to_host"] == 0


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.usefixtures("both_ways_of_compiled_graphs")
def test_a_compiled_function_that_fails_gives_nothing_and_changes_nothing(table):
    @torch.compile
    def count(x, calls):
        # What Dynamo makes of a plain assert, which pytest would rewrite.
        torch._assert_async((x >= 0).all(), "negative input")
        calls += 1
        return x * 2

    calls = torch.zeros(1).to("tpu")
    assert count(table, calls)[1].item() == 2
    with pytest.raises(RuntimeError, match="negative input"):
        count(-table, calls).tolist()
    with pytest.raises(IndexError):
        count(table[indices(*[99] * 10)], calls).tolist()
    assert calls.item() == 1 and count_errors() == 0


def test_an_error_stays_with_its_thread(table):
    def fail():
        table[indices(99)]
        torch.tpu.memory_allocated()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(fail).result()
        assert count_errors() == 0 and thread.submit(count_errors).result() == 1


def test_a_sum_that_is_never_read_keeps_little_history(table):
    total, index = torch.zeros(1, device="tpu"), indices(1)
    for turn in range(1500):
        total += table[index + 99 * (turn == 3)]
        torch.tpu.memory_allocated()
    assert count_errors() == 1 and total.item() == 1499


def test_errors_that_were_never_raised_are_printed_at_exit():
    script = """
        import torch
        x = torch.ones(3, device="tpu")
        try:
            (x.long() // (x.long() - 1)).cpu()
        except RuntimeError:
            pass
        x[x.long() + 7]
        torch.tpu.memory_allocated()
        torch._assert_async(x.sum() < 0, "still pending")
    """
    first, second = run_python(script).stderr.splitlines()
    assert "never raised" in first and "aten::index" in first and "still pending" in second


def export(model, path):
    torch.export.save(torch.export.export(model, (torch.ones(1, 2).to("tpu"),)), path)


SAVES = {
    "zip": lambda model, path: torch.save(model.state_dict(), path),
    "legacy": lambda model, path: torch.save(model, f=path, _use_new_zipfile_serialization=False),
    "script": lambda model, path: torch.jit.save(torch.jit.script(model), path),
    "export": export,
    "safetensors": lambda model, path: safetensors.torch.save_file(model.state_dict(), path),
    "shards": lambda model, path: dcp.save(model.state_dict(), checkpoint_id=path),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAVES)
def test_an_error_leaves_the_last_checkpoint_whole(name, table, tmp_path):
    def files():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    model, path = nn.Linear(2, 2).to("tpu"), tmp_path / "last.pt2"
    SAVES[name](model, path)
    before = files()
    with torch.no_grad():
        model.bias += table[indices(0, 99)]
    with pytest.raises((IndexError, RuntimeError, dcp.CheckpointException), match="out of range"):
        SAVES[name](model, path)
    assert files() == before
    SAVES[name](model, path)
    assert files().keys() == before.keys()


def test_a_spoiled_tensor_leaves_the_last_checkpoint_whole(table, tmp_path):
    (link := tmp_path / "link.pt").symlink_to(path := tmp_path / "last.pt")
    torch.save(table, link)
    path.chmod(0o640)
    spoiled = table[indices(99)]
    for _ in range(2):
        with pytest.raises(IndexError):
            torch.save([table + 1, spoiled], link)
    assert torch.load(link)[1].item() == 1
    torch.save(table + 2, link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert torch.load(path)[1].item() == 3 and len(list(tmp_path.iterdir())) == 2


def test_a_file_that_is_already_open_is_written_to_its_end(table, tmp_path):
    table[indices(99)]
    with (tmp_path / "a").open("wb") as file, pytest.raises(IndexError):
        torch.save([table + 1, table + 2], file)
    assert torch.load(tmp_path / "a")[1][0].item() == 2

    table[indices(99)]
    pickle.dump([table + 1, table + 2], file := io.BytesIO())
    assert count_errors() == 1 and pickle.loads(file.getvalue())[1][0].item() == 2


@pytest.mark.parametrize("fails_on_host", [False, True])
def test_the_step_after_the_last_token_never_raises(fails_on_host, unverified):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2, initializer_range=1.0,
        bos_token_id=0, eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[3, 4, 5]])
    end = int(model.generate(prompt, max_length=17, no_repeat_ngram_size=1)[0, -1])
    options = {"max_new_tokens": 100, "no_repeat_ngram_size": 1}
    expected = model.generate(prompt, eos_token_id=end, **options)

    def refuse(module, args, kwargs):
        cache = kwargs.get("cache") or kwargs.get("past_key_values")
        if fails_on_host and cache and cache.get_seq_length() == 16:
            raise ValueError("too long")

    moved = copy.deepcopy(model).to("tpu")
    moved.register_forward_pre_hook(refuse, with_kwargs=True)
    assert (
        moved.generate(prompt.to("tpu"), eos_token_id=end, **options).tolist() == expected.tolist()
    )
    assert count_errors() == 0
    # Here the step is a real one.
    with pytest.raises(ValueError if fails_on_host else IndexError):
        moved.generate(prompt.to("tpu"), eos_token_id=3, **options)
    assert count_errors() == 0
