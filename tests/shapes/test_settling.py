"""Whole steps whose sizes are drawn afresh from a range of two to one. Each matches the CPU,
forward and backward, and compiles at most 2 programs in the second half of 60 steps."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import counting, padding, programs_built, to_host
from torch import nn
from torch.nn.utils import rnn

STEPS = 60
pytestmark = pytest.mark.usefixtures("unverified")


def run(model, draw, forward=lambda model, *inputs: model(*inputs), reads_first=False, seed=0):
    """`draw` makes inputs, given a function that draws a size from n to 2n. Gives the count of
    programs that each step built."""
    sizes, copied, counts = random.Random(seed), copy.deepcopy(model).to("tpu"), []
    for _ in range(STEPS):
        inputs = draw(lambda least: sizes.randint(least, 2 * least))
        before, results = programs_built(), []
        for net, device in ((model, "cpu"), (copied, "tpu")):
            given = [x.to(device, copy=True).requires_grad_(x.is_floating_point()) for x in inputs]
            output = forward(net, *given)
            if reads_first:
                output.cpu()
            leaves = [x for x in (*given, *net.parameters()) if x.requires_grad]
            grads = torch.autograd.grad(output.sin().mean(), leaves, materialize_grads=True)
            results.append([output.detach(), *grads])
        for actual, expected in zip(to_host(results[1]), results[0], strict=True):
            scale = max(expected.abs().max().item(), 0.01)
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3 * scale)
        counts.append(programs_built() - before)
    return counts


def assert_settles(counts, record_property):
    record_property("programs", (sum(counts), sum(counts[STEPS // 2 :])))
    assert sum(counts[STEPS // 2 :]) <= 2, counts


def pictures(rank, least, channels=4):
    return lambda size: [torch.randn(2, channels, *(size(least) for _ in range(rank)))]


def convolutions(rank, width=4):
    plain, transposed = (getattr(nn, f"Conv{kind}{rank}d") for kind in ("", "Transpose"))
    return nn.Sequential(
        plain(4, width, 3, stride=2, padding=1),
        getattr(nn, f"BatchNorm{rank}d")(width),
        plain(width, width, 3, dilation=2, groups=2),
        nn.GroupNorm(2, width),
        transposed(width, 4, 4, stride=2, padding=1, output_padding=1),
        getattr(nn, f"InstanceNorm{rank}d")(4, affine=True),
    )


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def pools(x):
    kinds = [
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, 2, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.lp_pool2d(x, 2, 2),
        F.avg_pool2d(x, x.shape[2:]),
        F.max_pool2d(x, x.shape[2:]),
        F.adaptive_avg_pool2d(x, (3, 5)),
        F.adaptive_max_pool2d(x, (3, 5)),
    ]
    return sum(y.cos().mean((2, 3)) for y in kinds)


def resamplings(x):
    kinds = [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        F.interpolate(x, (9, 11), mode="bicubic", antialias=True),
        F.pad(x, (1, 2, 3, 1), "reflect"),
        F.pixel_shuffle(x, 2),
    ]
    return sum(y.cos().mean((1, 2, 3)) for y in kinds)


slow = pytest.mark.slow
LAYERS = {
    "1d": (lambda: convolutions(1), pictures(1, 40)),
    "2d": (lambda: convolutions(2, 32), pictures(2, 40)),
    "3d": (lambda: convolutions(3, 8), pictures(3, 14)),
    "pools": (lambda: Apply(pools), pictures(2, 20)),
    "resampling": (lambda: Apply(resamplings), pictures(2, 20)),
}


@pytest.mark.parametrize("name", [x if x == "2d" else pytest.param(x, marks=slow) for x in LAYERS])
def test_windows(name, record_property):
    make, draw = LAYERS[name]
    assert_settles(run(make(), draw), record_property)


@slow
def test_a_backward_pass_takes_the_padding_of_its_forward_pass(record_property):
    with counting() as grown:
        counts = run(convolutions(2, 32), pictures(2, 40), reads_first=True)
    assert_settles(counts, record_property)
    assert grown["launches"] == grown["executions"], "some buffer was copied to other padding"


def test_pictures_do_at_most_twice_the_work_and_run_exactly_once_they_stay():
    sizes, kernel = random.Random(0), torch.ones(64, 16, 3, 3, device="tpu").contiguous()
    torch.tpu.synchronize()

    def padded_and_exact_bytes(height, width):
        held = torch.tpu.memory_allocated()
        y = F.conv2d(torch.ones(1, 16, height, width).to("tpu"), kernel, padding=1)
        return torch.tpu.memory_allocated() - held, y.nbytes

    drawn = [(sizes.randint(65, 130), sizes.randint(65, 130)) for _ in range(STEPS)]
    padded, exact = torch.tensor([padded_and_exact_bytes(*each) for each in drawn]).T
    assert (padded.cumsum(0) <= 2 * exact.cumsum(0)).all() and (padded <= 4 * exact).all()
    assert (padded > exact).sum() > 50
    padded, exact = [padded_and_exact_bytes(77, 99) for _ in range(9)][-1]
    assert padded == exact


def test_a_change_of_padding_reads_nothing_back():
    model = nn.Sequential(nn.Embedding(50, 600), nn.Linear(600, 50)).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, length in enumerate([20, 30, 25, 31, 600, 700, 27]):
        with counting() as grown:
            ids, noise = torch.randint(50, (length,)), torch.randn(length, 50)
            labels = ids.to("tpu").flip(0)
            assert (labels >= 0).all()  # A small program, which pads more generously.
            F.cross_entropy(model(ids.to("tpu")) + noise.to("tpu"), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert grown["bytes_to_host"] == 1
        assert grown["bytes_to_device"] < 2 * ids.nbytes + noise.nbytes + 1000
        assert grown["programs"] == 0 or step in (0, 1, 4)


def packed(model, x):
    lengths = [x.size(0), *sorted(random.Random(x.size(0)).sample(range(1, x.size(0)), 2))[::-1]]
    return rnn.pad_packed_sequence(model(rnn.pack_padded_sequence(x, lengths))[0])[0]


RECURRENT = [(kind, form) for kind in (nn.RNN, nn.GRU, nn.LSTM) for form in ("padded", "packed")]


@slow
@pytest.mark.parametrize("kind, form", RECURRENT)
def test_recurrent_layers(kind, form, record_property):
    forward = packed if form == "packed" else lambda model, x: model(x)[0]
    model = kind(5, 6, num_layers=2, bidirectional=True)
    counts = run(model, lambda size: [torch.randn(size(24), 3, 5)], forward)
    assert_settles(counts, record_property)


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.decay = nn.Linear(5, 24), nn.Parameter(torch.rand(24))

    def forward(self, x):
        x, state, outputs = self.into(x), 0, []
        for step in range(x.size(1)):
            state = (self.decay * state + x[:, step]).tanh()
            outputs.append(state)
        return torch.stack(outputs, 1).cumsum(1) * x


@pytest.mark.parametrize("reads_first", [False, pytest.param(True, marks=slow)])
def test_a_python_loop_over_the_length(reads_first, record_property):
    with padding("poisoned"):
        counts = run(Scan(), lambda size: [torch.randn(2, size(16), 5)], reads_first=reads_first)
    assert_settles(counts, record_property)


def mamba():
    sizes = {"hidden_size": 32, "state_size": 8, "num_hidden_layers": 2, "vocab_size": 99}
    return transformers.MambaForCausalLM(transformers.MambaConfig(**sizes))


def qwen3_5():
    config = transformers.Qwen3_5TextConfig(
        vocab_size=99,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    )
    return transformers.Qwen3_5ForCausalLM(config)


@slow
@pytest.mark.parametrize(
    "make, least", [(mamba, 16), (mamba, 50), (mamba, 200), (qwen3_5, 50), (qwen3_5, 400)]
)
def test_models_with_loops(make, least, record_property):
    counts = run(
        make(),
        lambda size: [torch.randint(99, (2, size(least)))],
        lambda model, ids: model(ids, labels=ids, use_cache=False).loss,
    )
    assert_settles(counts, record_property)


@pytest.mark.parametrize("uploads_first", [False, True])
def test_an_evaluation_loop_that_reads_only_at_its_end(uploads_first):
    model = nn.Sequential(nn.Embedding(50, 8), *(nn.Linear(8, 8) for _ in range(3)), nn.Softmax(1))
    sizes = random.Random(0)
    batches = [torch.randint(50, (4, sizes.randint(40, 80))) for _ in range(STEPS)]

    @torch.no_grad()
    def evaluate(device):
        model.to(device)
        given = [x.to(device) for x in batches] if uploads_first else batches
        total, counts = torch.zeros((), device=device), []
        for x in given:
            total += model(x.to(device)).square().sum()
            counts.append(programs_built())
        return total.item(), programs_built() - counts[STEPS // 2 - 1]

    expected, _ = evaluate("cpu")
    with counting() as grown:
        total, late = evaluate("tpu")
    assert total == pytest.approx(expected, rel=1e-4)
    assert late == 0 and grown["executions"] > 40 and grown["bytes_to_host"] == 4
