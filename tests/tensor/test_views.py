"""Storage, views and copies."""

import io
import itertools
import random

import pytest
import torch
from support import EXACT, compare, counting, to_host


def random_view(rng, x):
    """A chain of view ops, chosen by the sizes alone."""
    for _ in range(rng.randint(1, 4)):
        if x.dim() == 0:
            break
        dim = rng.randrange(x.dim())
        start = rng.randrange(x.size(dim))
        choice = rng.choice(["slice", "step", "select", "permute", "diagonal", "unsqueeze", "view"])
        if choice == "slice":
            x = x.narrow(dim, start, rng.randint(1, x.size(dim) - start))
        elif choice == "step":
            x = x[(slice(None),) * dim + (slice(start, None, rng.randint(2, 3)),)]
        elif choice == "select":
            x = x.select(dim, start)
        elif choice == "permute":
            x = x.permute(rng.sample(range(x.dim()), x.dim()))
        elif choice == "diagonal" and x.dim() > 1:
            x = x.diagonal(0, 0, 1)
        elif choice == "unsqueeze":
            x = x.unsqueeze(dim)
        elif x.is_contiguous():
            x = x.view(rng.choice([n for n in range(1, 8) if x.numel() % n == 0]), -1)
    return x


@pytest.mark.parametrize("seed", range(8))
def test_random_views_read_and_write_what_the_cpu_does(seed):
    def program(device):
        rng, results = random.Random(seed), []
        for _ in range(25):
            shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 4))]
            base = torch.arange(torch.Size(shape).numel()).view(shape).to(device)
            results.append(random_view(rng, base).clone())
            random_view(rng, base).mul_(-3)
            results += [random_view(rng, base).clone(), base]
        return results

    compare(program, **EXACT)


@pytest.mark.parametrize("keep_original", [False, True])
def test_writes_that_read_the_tensor_they_overwrite(keep_original):
    def shift(x):
        rows = x.view(-1, 6)
        rows[1:] = rows[:-1].clone()

    def mirror(x):
        x.view(-1, 6)[:6].copy_(x.view(6, -1)[:, :6].t() + 1)

    def transpose(x):
        x.view(6, -1).copy_(x.view(-1, 6).t() * 2)

    def scatter(x):
        x.view(-1)[x.view(-1).flip(0)] = x.view(-1) + 1

    def update_at_own_index(x):
        x.view(-1, 6).index_copy_(0, x[0, 0, :1].clone(), x[-1, -1:] % 4 + 3)

    def program(device, start):
        results = []
        for write in (shift, mirror, transpose, scatter, update_at_own_index):
            x = start.cpu().to(device, copy=True)
            results.append(x.clone() if keep_original else ())
            write(x)
            results.append(x.cpu().to(device))
        return results

    compare(program, torch.arange(120).view(4, 5, 6), **EXACT)


def test_arbitrary_strides_read_what_the_cpu_does():
    def program(device, base):
        rng, results = random.Random(0), []
        for _ in range(60):
            sizes = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
            strides = [rng.randint(0, 9) for _ in sizes]
            results.append(base.as_strided(sizes, strides, rng.randint(0, 20)) + 1)
        return results

    compare(program, torch.arange(120).view(4, 5, 6), **EXACT)


def test_writing_through_interleaved_strides():
    def program(device, base):
        base.as_strided((3, 3), (2, 3)).copy_(torch.arange(9).view(3, 3))
        return base

    compare(program, torch.full((12,), -1), **EXACT)


def test_fill_through_an_expanded_view_but_no_arithmetic():
    base = torch.zeros(3, device="tpu")
    base.expand(2, 3).fill_(2)
    assert base.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="more than one element"):
        base.expand(2, 3).add_(1)


DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
]


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_copies_convert_between_all_dtypes_in_every_direction():
    def program(device, x):
        results = []
        for source, target in itertools.product(DTYPES, DTYPES):
            on_device = x.to(source).t()
            results.append(on_device.to(target))
            results.append(on_device.to("cpu", target).to(device))
            results.append(on_device.cpu().to(device, target))
        return results

    compare(program, torch.tensor([[0, 1.5, 2], [7.25, 100, 3]]), **EXACT)


def test_copies_broadcast_and_keep_to_their_destination():
    def program(device):
        x = torch.zeros(4, 6, device=device)
        x[1:3, ::2].copy_(torch.arange(3))
        x[0].copy_(torch.tensor(5))
        host = torch.ones(6, 8)
        host[:, 2:6].copy_(x.t())
        return x, host.to(device)

    compare(program, **EXACT)
    with pytest.raises(RuntimeError, match="broadcast shape"):
        torch.zeros(3, device="tpu").copy_(torch.zeros(2, 3))


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.int64, torch.int16])
def test_dtype_views_alias_the_same_bytes(dtype):
    def program(device, x):
        other = x.view(dtype)
        before = other.clone()
        other[1, 1:] = 0
        return before, x

    compare(program, torch.randn(3, 4), **EXACT)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_write_through_a_boolean_view_keeps_the_other_bytes(dtype):
    def program(device, x):
        x.view(torch.bool)[1:3] = torch.tensor([True, False], device=device)
        return x

    compare(program, torch.arange(2, 7).to(dtype), **EXACT)


def test_dtype_view_keeps_the_odd_bytes_at_the_end():
    def program(device, x):
        x[:8].view(torch.int32).add_(1)
        return x

    compare(program, torch.arange(10, dtype=torch.uint8), **EXACT)


def test_complex_views():
    def program(device, z):
        z.real.mul_(2)
        z.conj().imag[0] = 5
        return z, z.conj() * 2, z.conj(), torch.view_as_complex(torch.view_as_real(z).flip(-1))

    compare(program, torch.randn(3, 2, dtype=torch.complex64), **EXACT)


def test_resize_keeps_the_contents():
    def program(device, x):
        alias = x.view(-1)
        x.resize_(4, 4)
        x.view(-1)[6:] = -1
        return x, alias

    compare(program, torch.arange(6.0).view(2, 3), **EXACT)


def test_a_storage_shrunk_under_its_tensor_raises_until_it_grows_again():
    x = torch.ones(8, device="tpu")
    x.untyped_storage().resize_(0)
    for use in (lambda: x + 1, x.cpu, lambda: x.fill_(1)):
        with pytest.raises(RuntimeError, match="storage"):
            use()
    x.untyped_storage().resize_(32)
    assert x.fill_(3).tolist() == [3] * 8


def test_data_pointers_are_stable_distinct_and_offset():
    a, b = torch.empty(100, device="tpu"), torch.empty(100, device="tpu")
    pointer = a.data_ptr()
    assert a.fill_(1).sum().item() == 100
    assert 0 != pointer == a.data_ptr() == a[3:].data_ptr() - 12
    assert abs(b.data_ptr() - pointer) >= a.nbytes


def test_empty_clone_and_transfers_run_no_program():
    with counting() as grown:
        huge = torch.empty(1 << 42, device="tpu")
        host = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
        x = host.to("tpu", torch.float64).clone()
        back = x.cpu()
        element = x[1, 2, 3, 4].item()
    assert grown["executions"] == 0
    assert huge.numel() == 1 << 42
    assert back.stride() == x.stride() == host.stride()
    assert torch.equal(back, host.double()) and element == host[1, 2, 3, 4].item()


def test_reading_part_of_a_large_tensor_fetches_only_that():
    x = torch.arange(1 << 20, device="tpu").view(1024, 1024)
    with counting() as grown:
        assert x[5, 7:9].tolist() == [5 * 1024 + 7, 5 * 1024 + 8]
    assert grown["bytes_to_host"] == 16


def test_save_and_load_keep_device_views_and_sharing():
    base = torch.arange(24.0, device="tpu").view(4, 6) * 2
    state = {"base": base, "view": base[1:, ::2].t(), "flags": base > 9, "half": base.bfloat16()}
    file = io.BytesIO()
    torch.save(state, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(to_host(loaded), to_host(state), **EXACT)

    loaded["base"].neg_()
    assert torch.equal(loaded["view"], -state["view"])
    assert torch.equal(loaded["half"] + loaded["flags"], state["half"] + state["flags"])


def test_cpu_checkpoint_loads_onto_the_device():
    weight = torch.randn(5, 3)
    file = io.BytesIO()
    torch.save(weight, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="tpu")
    torch.testing.assert_close(to_host(loaded * 2), weight * 2, **EXACT)


def test_tensors_print_as_on_the_cpu():
    host = torch.tensor([[1.5, -2.0], [0.25, 300.0]])
    assert repr(host.to("tpu")) == repr(host)[:-1] + ", device='tpu:0')"


def test_subscripts_lay_out_their_results_as_the_cpu_does():
    """That decides whether a later `flatten` is a view, and so what a write to it changes."""

    def program(device, x, index):
        results = [
            x.transpose(1, 2)[index],
            x.permute(2, 1, 0)[:, index],
            x.permute(2, 0, 1)[index, :, index],
            x[index.expand(2, 3).contiguous().t()],
            x.transpose(1, 2)[x[:, 0, 0] > 0],
        ]
        return results, [torch.tensor(each.stride(), device=device) for each in results]

    compare(program, torch.arange(120).view(4, 5, 6), torch.tensor([3, 0, 1]), **EXACT)


def test_an_empty_product_of_booleans_is_false():
    compare(lambda _, x: x @ x.mT, torch.ones(2, 3, 0, dtype=torch.bool))


def test_an_op_that_comes_again_is_planned_for_its_own_arguments():
    def results(device):
        x = torch.arange(9, device=device).reshape(3, 3)
        operands = [x, x.T, x[:1], x.float(), x[0, 0].double(), torch.tensor(2.5).double(), 2.5, 2]
        for default in (torch.float32, torch.float64):
            torch.set_default_dtype(default)
            for a, b in itertools.product(operands[:5], operands):
                yield from ((y.dtype, y.shape, y.stride()) for y in (a / b, a * b))

    try:
        assert list(results("tpu")) == list(results("cpu"))
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_op_that_passed_is_still_refused_for_other_values_and_offsets():
    x, y = torch.arange(8, device="tpu"), torch.arange(8, device="tpu")
    x[1:].add_(y[:-1]).pow(2)
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    with pytest.raises(RuntimeError, match="negative integer powers"):
        x[1:].pow(-2)


def pool_as(kind, pool):
    """A view of [rows, 4, 64] that starts within `pool`, of bytes."""
    if kind == "strided":
        return pool.view(torch.float32).view(4, -1, 128)[:, 7:, 64:].transpose(0, 1)
    return pool.view(kind).view(-1, 4, 64)[7:]


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.uint8, "strided"], ids=str)
def test_writes_and_gathers_through_a_view_cost_what_they_touch(kind):
    def step(pool, index, rows):
        view = pool_as(kind, pool)
        rows = rows.to(view.dtype)
        view.index_copy_(0, index, rows)
        view[index + 1, 2] = rows[:, 0]
        view[index + 2, :, index % 64] = rows[:, :, 0]
        view.index_fill_(0, index + 3, 5)
        view.scatter_(0, index[:, None, None] + 4, rows[:, :1, :1])
        return view.index_select(0, index), view[index + 1], view[index - 9000, :, 3]

    given = torch.randint(60, (32 << 20,), dtype=torch.uint8), torch.arange(16) * 500
    given += (torch.rand(16, 4, 64) * 99,)
    moved = [x.to("tpu") + 0 for x in given]
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    results = [x.cpu() for x in step(*moved)]
    assert torch.tpu.max_memory_allocated() - before < 1 << 20
    torch.testing.assert_close(results, list(step(*given)), rtol=0, atol=0)
    assert torch.equal(moved[0].cpu(), given[0])


def test_a_bad_index_into_a_large_view_writes_nothing():
    pool = torch.zeros(1 << 12, 256, device="tpu") + 1
    torch.tpu.synchronize()
    pool[8:-8].index_fill_(0, torch.tensor([0, len(pool) - 16], device="tpu"), 2)
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    assert pool.max() == 1
