"""Behaviours that accelerator backends tend to get wrong."""

import gc
import io
import math
import multiprocessing
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import EXACT, assert_settled, compare, fresh_copy, metric, programs_built, to_host
from torch import nn

# Views, aliasing and in-place writes


def test_view_still_aliases_its_base_after_a_sync():
    """A write through a view made before a sync reaches the base."""

    def program(device):
        base = torch.zeros(1, 10, device=device)
        column = base.view(10, 1)
        torch.tpu.synchronize()
        column[0] = 1
        return base, column

    base, _ = compare(program, **EXACT)
    assert base.tolist() == [[1] + [0] * 9]


def test_data_mutation_reaches_views_but_data_rebinding_does_not():
    """Writing through .data changes the storage; assigning to .data replaces it."""

    def program(device):
        base = torch.zeros(10, device=device)
        grid = base.view(2, 5)
        base.data.add_(1)
        grid_after_write = grid.clone()
        base.data = base.data + 1
        return grid_after_write, grid, base

    grid_after_write, grid, base = compare(program, **EXACT)
    assert grid_after_write.tolist() == grid.tolist() == [[1] * 5] * 2
    assert base.tolist() == [2] * 10


def test_out_argument_writes_through_a_view():
    """An out= result lands in the buffer that the out tensor views."""

    def program(device, source, index):
        flat = torch.zeros(100, device=device)
        torch.index_select(source, 0, index, out=flat.view(5, 4, 5))
        return flat

    source, index = torch.randn(3, 4, 5), torch.tensor([2, 0, 1, 1, 2])
    flat = compare(program, source, index, **EXACT)
    assert torch.equal(flat, source[index].flatten())


def test_as_strided_offsets_are_relative_to_the_storage():
    """as_strided inherits a slice's offset by default and can reach before it."""

    def program(device):
        tail = torch.arange(5, device=device)[2:]
        return tail.as_strided((2,), (1,)), tail.as_strided((4,), (1,), 0)

    inherited, explicit = compare(program, **EXACT)
    assert inherited.tolist() == [2, 3]
    assert explicit.tolist() == [0, 1, 2, 3]


def test_pending_result_survives_an_update_of_its_operand():
    """Updating and saving a tensor leaves its old value to work not yet run."""

    def program(device, a, b):
        torch.tpu.synchronize()
        pending = a + b
        b.add_(1)
        saved = io.BytesIO()
        torch.save(b, saved)
        torch.tpu.synchronize()
        saved.seek(0)
        return b, pending, torch.load(saved)

    results = compare(program, torch.tensor([1]), torch.tensor([2]), **EXACT)
    assert [t.item() for t in results] == [3, 3, 3]


def test_graphs_that_differ_only_in_wiring_are_not_confused():
    """The same operations on the same shapes, wired differently, stay distinct."""

    def program(device, p, q, r):
        p2, q2, r2 = p.clone(), q.clone(), r.clone()
        torch.tpu.synchronize()
        first = p.t(), q.t(), r.t(), p * q + r
        torch.tpu.synchronize()
        second = p2.t(), q2.t(), r2.t(), p2 * r2 + q2
        torch.tpu.synchronize()
        return first, second

    first, second = compare(program, *(torch.randn(12, 12) for _ in range(3)))
    assert not torch.allclose(first[-1], second[-1])


def test_in_place_update_of_transposed_tensors():
    """addcdiv_ is right when its target and operands are all non-contiguous."""

    def program(device, target, numerator, denominator):
        target.addcdiv_(numerator, denominator)
        return target

    compare(program, *((torch.rand(2, 3) + 0.5).t() for _ in range(3)))


# Transfers and modules


def test_cpu_scalar_operand_is_read_at_its_own_offset():
    """A 0-dim element of a CPU vector supplies its own value, not the first one."""

    def program(device):
        fours = torch.full((2, 2), 4.0, device=device)
        return [fours * factor for factor in torch.tensor([9.0, 2.0, 7.0])]

    products = compare(program, **EXACT)
    assert [t.unique().item() for t in products] == [36, 8, 28]


def test_non_blocking_upload_outlives_its_source():
    """Dropping the source of a non-blocking upload does not corrupt the copy."""
    uploads, litter = [], []
    for value in (11.0, 22.0, 33.0):
        source = torch.tensor([value])
        uploads.append(source.to("tpu", non_blocking=True))
        del source
        litter += [torch.tensor([-1.0]) for _ in range(16)]  # Reuse freed memory.
    assert to_host(torch.cat(uploads)).tolist() == [11, 22, 33]


def test_moving_a_module_keeps_its_parameter_objects():
    """An optimizer built before .to() still trains the module afterwards."""
    layer = nn.Linear(4, 4)
    kept = list(layer.parameters())
    initial = [p.detach().clone() for p in kept]
    optimizer = torch.optim.SGD(kept, lr=0.5)

    layer.to("tpu")
    assert [id(p) for p in layer.parameters()] == [id(p) for p in kept]

    layer(torch.ones(1, 4, device="tpu")).sum().backward()  # Every gradient is 1.
    optimizer.step()
    torch.testing.assert_close(to_host(kept), [p - 0.5 for p in initial])


def test_moving_a_module_keeps_weights_tied():
    """A Parameter shared by two layers is still one Parameter after .to()."""
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False))
    model[1].weight = model[0].weight
    initial = model[0].weight.detach().clone()

    model.to("tpu")
    assert model[0].weight is model[1].weight
    torch.testing.assert_close(to_host(list(model.parameters())), [initial], **EXACT)


def test_module_moved_outside_inference_mode_runs_inside_it():
    """Ordinary parameters can be used under inference_mode."""

    def program(device, layer):
        with torch.inference_mode():
            return layer(torch.zeros(4, 3, device=device))

    compare(program, nn.Linear(3, 128))


def test_checkpoint_loads_in_a_process_without_the_backend(tmp_path):
    """A saved state dict needs only torch and map_location="cpu" to be read."""
    layer = nn.Linear(4, 4)
    expected = {name: t.clone() for name, t in layer.state_dict().items()}
    saved, resaved = tmp_path / "device.pt", tmp_path / "host.pt"
    torch.save(layer.to("tpu").state_dict(), saved)

    script = (
        "import sys, torch\n"
        "state = torch.load(sys.argv[1], map_location='cpu', weights_only=True)\n"
        "assert not hasattr(torch, 'tpu'), 'the backend was loaded'\n"
        "torch.save(state, sys.argv[2])\n"
    )
    child = subprocess.run(
        [sys.executable, "-c", script, saved, resaved],
        env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert child.returncode == 0, child.stderr
    torch.testing.assert_close(torch.load(resaved), expected, **EXACT)


# Numerics and edge cases


def test_zero_dim_int64_operand_does_not_widen_int32():
    """int32 plus a 0-dim int64 CPU tensor is int32, and can then be cast up."""

    def program(device, x):
        total = x + torch.tensor(7)
        return total.long(), total

    x = torch.arange(10, dtype=torch.int32).view(1, 10)
    widened, total = compare(program, x, **EXACT)
    assert (total.dtype, widened.dtype) == (torch.int32, torch.int64)


@pytest.mark.parametrize("divisor", [math.sqrt(128), 1.003])
def test_python_scalar_is_not_rounded_to_bfloat16(divisor):
    """bfloat16 over a Python float is computed in float32 and rounded once."""
    x = torch.randn(100, 100).bfloat16()
    quotient = compare(lambda device, x: x / divisor, x, **EXACT)
    assert torch.equal(quotient, (x.float() / divisor).bfloat16())


def test_integer_remainder_is_exact_beyond_float32_precision():
    """The remainder of an int64 above 2**24 does not pass through a float."""
    remainder = compare(lambda device, x: x % 31, torch.tensor(42309891), **EXACT)
    assert remainder.item() == 6


@pytest.mark.parametrize(
    "low, high", [(-100, 100), (-100, None), (None, 100)], ids=["both", "min", "max"]
)
def test_clamp_propagates_nan(low, high):
    """NaN stays NaN whichever bounds clamp is given."""
    x = torch.tensor([math.nan, 1, 2])
    clamped = compare(lambda device, x: x.clamp(low, high), x, equal_nan=True, **EXACT)
    assert clamped.isnan().tolist() == [True, False, False]


def test_fully_masked_attention_row_is_zero():
    """A query that may attend to nothing yields zeros rather than NaN."""

    def program(device, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    mask = torch.tensor([[False, False], [True, True]])
    out = compare(program, *(torch.randn(1, 1, 2, 4) for _ in range(3)), mask)
    assert out[0, 0, 0].tolist() == [0] * 4


def test_out_of_range_embedding_index_raises():
    """A bad index raises, at the latest when the result is read."""
    table = nn.Embedding(3, 5)
    compare(lambda device, table, ids: table(ids), table, torch.arange(3), **EXACT)

    table.to("tpu")
    ids = torch.arange(4, device="tpu")
    with pytest.raises(IndexError, match="aten::embedding: index out of range"):
        table(ids).cpu()


def test_cummax_of_an_empty_tensor_is_empty():
    """A scan over no elements returns empty values and empty int64 indices."""
    values, indices = compare(lambda device, x: x.cummax(-1), torch.empty(0))
    assert values.shape == indices.shape == (0,)
    assert indices.dtype == torch.int64


# Random numbers


def test_manual_seed_controls_the_device_generator():
    """torch.manual_seed makes device draws repeat, and another seed changes them."""

    def draw(seed):
        torch.manual_seed(seed)
        return torch.empty(5, device="tpu").uniform_()

    first, again, other = to_host([draw(0), draw(0), draw(1)])
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


# Recompilation, memory and synchronisation


def test_random_operations_do_not_recompile():
    """A loop that draws new random matrices stops compiling after two steps."""
    totals, counts = [], []
    for _ in range(10):
        a = torch.randn(1024, 1024, device="tpu")
        b = torch.randn(1024, 1024, device="tpu")
        totals.append(float((a @ b).sum()))
        expected = to_host(a).double().sum(0) @ to_host(b).double().sum(1)
        assert totals[-1] == pytest.approx(expected.item(), abs=30)  # Sums are ~3e4.
        counts.append(programs_built())

    assert len(set(totals)) == 10
    assert_settled(counts, after_step=2)


def test_changing_scalar_does_not_recompile():
    """A scalar may change every step, and coincide with another, at no compile."""
    ones = torch.ones(2, 2, device="tpu")
    torch.tpu.synchronize()
    counts = []
    for alpha in range(10):
        result = ones.add(ones, alpha=5).add(ones, alpha=alpha)
        torch.tpu.synchronize()
        assert to_host(result).tolist() == [[6 + alpha] * 2] * 2
        counts.append(programs_built())
    assert_settled(counts, after_step=2)


def test_moving_index_does_not_recompile():
    """A decode loop reads and writes a new column each step with the same programs."""
    start = torch.arange(8) * 100
    tokens = torch.zeros(8, 32, dtype=torch.int64)
    tokens[:, 0] = start
    tokens = tokens.to("tpu")
    counts = []
    for t in range(1, 32):
        tokens[:, t] = tokens[:, t - 1] + 1
        assert tokens[3, t].item() == 300 + t
        counts.append(programs_built())

    assert torch.equal(to_host(tokens), start[:, None] + torch.arange(32))
    assert_settled(counts, after_step=3)


def test_gradient_accumulation_does_not_pile_up_memory(unverified):
    """Eight unsynced backward passes peak at no more than twice the memory of one."""
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.ReLU())))
    batches = torch.randn(8, 4096, 256)

    def train(device, model, passes=8):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in batches[:passes]:
            model(batch.to(device, copy=True)).square().mean().backward()
        optimizer.step()
        return [(p, p.grad) for p in model.parameters()]

    def peak_memory(passes):
        gc.collect()
        torch.tpu.synchronize()
        torch.accelerator.reset_peak_memory_stats()
        held_before = torch.accelerator.max_memory_allocated()
        results = train("tpu", fresh_copy(model, "tpu"), passes)
        torch.tpu.synchronize()
        del results  # Kept until here so that the work cannot be dropped as dead.
        return torch.accelerator.max_memory_allocated() - held_before

    compare(train, model, rtol=1e-3, atol=1e-6)
    one, eight = peak_memory(1), peak_memory(8)
    assert one >= batches[0].nbytes, "the peak does not even cover the input"
    assert eight <= 2 * one


def test_synchronize_leaves_no_work_for_a_later_read():
    """All has run once synchronize() returns, so reading runs nothing."""

    def attention(q, k, v):
        return (q @ k.transpose(-1, -2) / 8).softmax(-1) @ v

    host = [torch.randn(2, 8, 1024, 64) for _ in range(3)]
    q, k, v = (fresh_copy(t, "tpu") for t in host)
    attention(v, k, q).cpu()  # Warm up on other values.
    torch.tpu.synchronize()

    before_call = metric("executions")
    out = attention(q, k, v)
    torch.tpu.synchronize()
    after_sync = metric("executions")
    result = to_host(out)
    after_read = metric("executions")

    torch.testing.assert_close(result, attention(*host), rtol=1e-4, atol=1e-5)
    assert before_call < after_sync == after_read


# Forked processes


def test_forked_child_is_told_to_use_spawn():
    """Using the device after a fork fails promptly with advice instead of hanging."""
    assert torch.ones(2, device="tpu").sum().item() == 2
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def allocate():
        try:
            torch.empty(2, device="tpu")
            sender.send("allocated")
        except RuntimeError as error:
            sender.send(f"RuntimeError: {error}")

    child = context.Process(target=allocate)
    child.start()
    sender.close()  # A child that dies silently now shows up as EOFError.
    try:
        assert receiver.poll(20), "the child hung"
        outcome = receiver.recv()
    finally:
        child.kill()
        child.join()

    assert outcome.startswith("RuntimeError") and "spawn" in outcome, outcome
    assert torch.ones(3, device="tpu").sum().item() == 3


@pytest.mark.parametrize("pin_memory", [False, True])
def test_data_loader_with_forked_workers_finishes(pin_memory):
    """Forked workers that stay on the CPU can feed a device already in use."""
    assert torch.ones(2, device="tpu").sum().item() == 2
    data = torch.arange(64.0).view(16, 4)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(data),
        batch_size=4,
        num_workers=2,
        multiprocessing_context="fork",
        pin_memory=pin_memory,
        timeout=30,
    )
    doubled = [batch.to("tpu", non_blocking=True) * 2 for (batch,) in loader]
    assert torch.equal(to_host(torch.cat(doubled)), data * 2)
