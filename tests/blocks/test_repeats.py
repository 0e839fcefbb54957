"""Programs that repeat themselves are split into blocks, and nothing else changes."""

import concurrent.futures
import copy
import json
import time

import pytest
import torch
import torch.nn.functional as F
from support import EXACT, block_metrics, compare, counting, forget_programs, padding, run_python
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("unverified")


class Layer(nn.Module):
    def __init__(self, width, attends):
        super().__init__()
        self.norm, self.attends = nn.LayerNorm(width), attends
        self.first, self.second = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        y = self.norm(x)
        if self.attends:
            y = F.scaled_dot_product_attention(y[None], y[None], y[None], is_causal=True)[0]
        return x + self.second(F.gelu(self.first(y))) / 4


def stack(depth, width=8, attends=lambda index: False):
    return nn.Sequential(*(Layer(width, attends(index)) for index in range(depth)))


def train(device, model, x, forward=lambda model, x: model(x), steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        forward(model, x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return [weight.detach() for weight in model.parameters()]


def checkpointed(model, x):
    for layer in model:
        x = checkpoint(layer, x, use_reentrant=False)
    return x


@pytest.mark.parametrize(
    ("attends", "forward"),
    [(lambda index: index % 3 == 2, lambda model, x: model(x)), (lambda _: False, checkpointed)],
    ids=["alternating", "checkpointed"],
)
def test_more_layers_reuse_the_blocks_of_fewer(attends, forward):
    def gradients(device, model, x):
        return torch.autograd.grad(forward(model, x).square().mean(), [*model.parameters()])

    def cost(depth):
        with counting() as grown:
            compare(gradients, stack(depth, 8, attends), x)
        return grown

    x = torch.randn(2, 5, 8)
    shallow, deep = cost(18), cost(54)
    assert shallow["executions"] == deep["executions"]
    assert deep["launches"] > shallow["launches"] > shallow["executions"]
    # Where kinds alternate, a deeper model may be better cut at other places.
    assert deep["blocks_compiled"] <= (0 if forward is checkpointed else shallow["blocks_compiled"])


def test_a_step_that_appends_to_caches_launches_several_layers_at_once():
    def decode(device, model, x):
        caches = [torch.zeros(3, 512).to(device) for _ in model]
        for _ in range(5):
            with counting() as grown:
                for index, layer in enumerate(model):
                    caches[index] = torch.cat([caches[index], x])
                    x = layer(x + caches[index].mean(0))
                x.cpu()
            launches.append(grown["launches"])
        return x, caches

    launches = []
    model = stack(24, 512).requires_grad_(False)
    compare(decode, model, torch.randn(1, 512))
    first, *_, last = launches[5:]
    assert first >= 24 and last <= 6


def test_a_deep_model_trains_in_blocks():
    with counting() as grown:
        compare(train, stack(40), torch.randn(2, 5, 8))
    assert grown["executions"] == 4 and grown["launches"] > 2 * grown["blocks_compiled"]


def test_a_compiled_model_is_split_too(fresh_dynamo):
    model, x = stack(24), torch.randn(2, 5, 8)
    compiled = torch.compile(copy.deepcopy(model).to("tpu"))
    with counting() as grown, torch.no_grad():
        torch.testing.assert_close(compiled(x.to("tpu")).cpu(), model(x))
    assert grown["executions"] == 1 and grown["blocks_compiled"] <= 3 < grown["launches"]


def test_sizes_may_change_across_blocks():
    model = stack(16, attends=lambda _: True).requires_grad_(False)
    with padding("poisoned"):
        for batch, length in [(2, 5), (3, 7), (4, 6)]:
            with counting() as grown:
                compare(lambda _, model, x: model(x), model, torch.randn(batch, length, 8))
    assert grown["programs"] == 0 and grown["padded_executions"] == 1 < grown["launches"]


def discounted(device, rewards):
    sums, last, steps = torch.zeros_like(rewards), 0, []
    for row in reversed(range(len(rewards))):
        sums[row] = last = rewards[row] + 0.5 * last
        steps.append(last)
    return sums, torch.stack(steps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loop_over_rows_and_its_gradient(dtype):
    def with_gradient(device, rewards):
        total = sum(
            row.square().sum() for row in map(rewards.requires_grad_().__getitem__, range(200))
        )
        return torch.autograd.grad(total, rewards), discounted(device, rewards.detach())

    with counting() as grown:
        compare(with_gradient, torch.randint(-2, 3, (200, 4)).to(dtype), **EXACT)
    assert grown["blocks_compiled"] <= 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_single_scalar_reaches_its_block(dtype):
    def turns(device, x):
        y = x + 7
        for _ in range(200):
            y = torch.maximum(y - x, x)
        return y

    with counting() as grown:
        compare(turns, torch.arange(-2, 3).to(dtype), **EXACT)
    assert grown["launches"] > grown["executions"]


def test_a_long_loop_that_reads_nothing_compiles_its_turns_once():
    with counting() as grown:
        x = torch.arange(11, device="tpu")
        for _ in range(5000):
            x = ((x * 31 + 7) ^ 5) % 65521
        x.cpu()
    assert grown["executions"] > 2 and grown["programs"] == 1


def test_large_elementwise_updates_are_launched_in_pairs():
    tensors = [torch.ones(1 << 19).to("tpu") for _ in range(48)]
    with counting() as grown:
        for x in tensors:
            x.mul_(3).add_(1).abs_().sub_(2)
        torch.tpu.synchronize()
    assert grown["launches"] <= 26 and all(x[-1].item() == 2 for x in tensors)


def test_an_optimiser_compiles_each_shape_once():
    def step(device, *gradients):
        weights = [torch.ones(each.shape).to(device).requires_grad_() for each in gradients]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        torch.optim.AdamW(weights).step()
        return [weight.detach() for weight in weights]

    with counting() as grown:
        compare(step, *(torch.randn(rows, 4) for rows in torch.randint(2, 5, (600,)).tolist()))
    assert grown["executions"] == 1 and grown["blocks_compiled"] <= 8


def test_updates_stay_in_place_across_blocks():
    tensors = [torch.ones(1 << 18).to("tpu") for _ in range(64)]
    kept = tensors[40].clone()
    torch.tpu.reset_peak_memory_stats()
    held = torch.tpu.memory_allocated()
    with counting() as grown:
        for x in tensors:
            x.mul_(3).add_(1).abs_().sub_(2)
        torch.tpu.synchronize()
    assert grown["launches"] > 1
    assert torch.tpu.max_memory_allocated() - held <= 2 * kept.nbytes
    assert kept.eq(1).all() and all(x[-1].item() == 2 for x in tensors)


def test_independent_batches_are_not_alive_together():
    weight, x = torch.ones(4, 1 << 12).to("tpu"), torch.ones(512, 4).to("tpu")
    torch.tpu.reset_peak_memory_stats()
    held = torch.tpu.memory_allocated()
    total = sum(((x + batch) @ weight).argmax(1).sum() for batch in range(24))
    assert total.item() == 0
    assert torch.tpu.max_memory_allocated() - held < 3 * 512 * weight[0].nbytes


def test_a_failed_check_spoils_only_what_follows_it():
    table, x, seen = torch.ones(4, 8).to("tpu"), torch.zeros(2, 8).to("tpu"), []
    with counting() as grown:
        for turn in range(60):
            rows = torch.tensor([0, 9 if turn == 37 else 1]).to("tpu")
            x = (x + F.embedding(rows, table)).abs().clamp(max=100)
            seen.append(x)
        assert seen[36].cpu().eq(37).all()
    assert grown["executions"] == 1 < grown["launches"]
    for spoiled in (seen[37], seen[-1]):
        with pytest.raises(IndexError, match="index out of range"):
            spoiled.cpu()


def test_a_second_process_compiles_nothing_and_agrees_bit_for_bit(tmp_path):
    script = """
        import json, torch
        from torch_tpu import _C
        torch.manual_seed(0)
        x = torch.randn(4, 8).to("tpu")
        for _ in range(60):
            x = torch.softmax(x @ torch.randn(8, 8).to("tpu"), 1) + x / 3
        print(json.dumps([x.tolist(), _C.block_metrics()]))
    """

    def run(_=None):
        return json.loads(run_python(script, TORCH_TPU_CACHE_DIR=tmp_path).stdout)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        (first, one), (second, other) = pool.map(run, range(2))
    third, warm = run()
    assert first == second == third and warm["blocks_compiled"] == 0 < warm["launches"] - 1
    # Each block was compiled by one of the two, and there is a note that they exist.
    assert one["blocks_compiled"] + other["blocks_compiled"] == len(list(tmp_path.iterdir())) - 1


def long_step(x):
    for number in range(150):
        x = x.abs() + number
    return x


def test_an_earned_program_is_taken_at_a_fixed_count():
    def padded_runs():
        forget_programs()
        with counting() as grown:
            for size in [5, 6] + [7] * 50:
                assert long_step(torch.zeros(size).to("tpu"))[0].item() == sum(range(150))
        return grown["padded_executions"], grown["compilations"]

    # The size 6, then seven times before it is earned, and 32 while it compiles.
    assert padded_runs() == padded_runs() == (40, 3)


def test_what_is_cheap_to_make_from_a_saved_value_is_not_stored():
    def peak(activation):
        x = torch.randn(1 << 18).to("tpu").requires_grad_()
        torch.tpu.reset_peak_memory_stats()
        y = x
        for _ in range(40):
            y = activation(y.sin(), y)
        y.sum().backward()
        return torch.tpu.max_memory_allocated()

    plain = peak(lambda a, b: a.cos() * b * a)
    assert peak(lambda a, b: a.cos() * (b / 2) * (a + 1)) < 1.1 * plain


def test_the_next_bucket_of_a_growing_size_is_compiled_before_it_is_needed():
    def grow_to(size):
        nonlocal cache
        with counting() as grown:
            while len(cache) < size:
                cache = torch.cat([cache, long_step(cache[-1:]) % 7])
                torch.tpu.synchronize()
        return grown

    cache = torch.zeros(60).to("tpu")
    grow_to(90)
    before, deadline = block_metrics()["blocks_compiled"], time.monotonic() + 120
    assert grow_to(120)["compilations"] == 0
    while block_metrics()["blocks_compiled"] == before:
        assert time.monotonic() < deadline, "nothing was compiled in the background"
        time.sleep(0.01)
    later = grow_to(140)
    # One block copies the cache into the larger bucket.
    assert later["compilations"] == 1 and later["blocks_compiled"] <= 2
