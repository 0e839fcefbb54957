"""Padding never shows.

Programs run at several sizes, so that all but the first are padded, with the padding filled with
NaN and extreme integers after every op. They must agree with the CPU and with exact programs.
"""

import functools
import io
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import EXACT, compare, counting, forget_programs, padding, to_host


def merged(op):
    """Applies `op` while the first two axes are one, so that their padding is interleaved."""
    return lambda x: op(x.flatten(0, 1)).unflatten(0, x.shape[:2])


def positions(x, dim=0):
    """Valid indices into `dim`, which depend on the data."""
    return x.abs().long() % x.size(dim)


def assign(x, where, value):
    x = x.clone()
    x[where] = value
    return x


def fixed(x):
    """Gives the last axis a size that does not vary."""
    return torch.stack([x[..., 0], x[..., -1], -x[..., 0], x.sum(2)], 2)


def taps(x, *sizes):
    """A kernel of small whole numbers."""
    return (torch.arange(math.prod(sizes), device=x.device) % 5 - 2.0).view(sizes)


def of_pictures(op):
    """Applies `op` to a batch of pictures with two channels."""
    return lambda x: op(torch.stack([x, 1 - x], 1)).flatten(0, 1)


def of_volume(op):
    return lambda x: op(x[None, None])[0, 0]


def with_places(values, places):
    return values + places


def attention(x, **options):
    q = x[:, None].repeat(1, 2, 1, 1) / 4
    return F.scaled_dot_product_attention(q, x[:, None] / 2, x[:, None], enable_gqa=True, **options)


# Each maps small whole numbers of rank 3 to the same, exactly, so that they can be chained.
STEPS = {
    "pointwise": lambda x: torch.where(x > 0, x * 2 - 1, x.abs()),
    "permute": lambda x: x.permute(2, 0, 1).contiguous(),
    "sum": lambda x: x + x.sum(1, keepdim=True),
    "max": lambda x: x - x.amax((0, 2), keepdim=True) + x.min(),
    "prod": lambda x: x + (x.sign() * 2 - 1).sign().prod(0),
    "any": lambda x: x + (x > 2).any(1, keepdim=True) + (x > -3).all(0),
    "argmax": lambda x: x + x.argmax(1, keepdim=True) + x.argmin(),
    "cumsum": lambda x: x.cumsum(1),
    "cummax": lambda x: x.cummax(0).indices.float(),
    "sort": lambda x: sum(x.sort(stable=True, dim=1)),
    "sort integers down": lambda x: sum(x.long().sort(stable=True, dim=2, descending=True)).float(),
    "flip": lambda x: x.flip(0, 2),
    "roll": lambda x: x.roll(2, 1),
    "cat": lambda x: torch.cat([x, x[:, :1] + 1, -x], 1),
    "stack": lambda x: torch.stack([x, x + 1], 2).flatten(2),
    "pad": lambda x: F.pad(x, (1, 2), value=3),
    "slice": lambda x: torch.cat([x, x], 2)[:, :, x.size(2) // 2 + 1 :],
    "step": lambda x: x.repeat(1, 2, 1)[:, ::2],
    "select": lambda x: x + x[:, -1:] + x[x.size(0) // 2],
    "update": lambda x: assign(x, (slice(None), slice(1, None)), x[:, :-1]),
    "update one": lambda x: assign(x, (..., -1), 2),
    "diagonal": lambda x: x + x.diagonal(0, 0, 1).sum(),
    "unfold": lambda x: x.repeat(1, 1, 2).unfold(2, 2, 1).sum(-1),
    "reshape": lambda x: x.reshape(x.size(1), x.size(2), x.size(0)) + 1,
    "matmul": lambda x: x @ x.mT,
    "matmul of integers": lambda x: (x.long().mT @ x.long()).float(),
    "tril": lambda x: x.tril(1),
    "arange": lambda x: x + torch.arange(x.numel(), device=x.device).view(x.shape),
    "gather": lambda x: x.gather(1, positions(x, 1)),
    "index": lambda x: x[positions(x)[:, 0, 0], :, positions(x, 2)[:, 0, 0]][..., None] + x,
    "scatter": lambda x: x.scatter_add(2, positions(x, 2), x),
    "index copy": lambda x: x.index_copy(1, positions(x, 1)[:1, 0, 0], x[:, :1] + 1),
    "bitcast": lambda x: (x + 0.0).contiguous().view(torch.int16).float(),
    "bfloat16": lambda x: torch.cat([x.bfloat16(), x[:1].bfloat16()]).float(),
    "mask": lambda x: x + x[x > 0].sum(),
    "convolution": lambda x: x + F.conv1d(fixed(x), fixed(x)[:1, :, :3]).sum(2, keepdim=True),
    "sum pool": lambda x: x + 2 * F.avg_pool1d(fixed(x), 2).sum((1, 2), keepdim=True),
    "max pool": lambda x: x + sum(F.max_pool1d(fixed(x), 4, return_indices=True)),
    "convolution of channels": lambda x: F.conv1d(x, x[:, :, :2] + 1, padding=1),
    "convolution in 1d": lambda x: F.conv1d(x.flatten(1)[:, None], taps(x, 2, 1, 3), None, 2, 1),
    "convolution in 2d": of_pictures(lambda x: F.conv2d(x, taps(x, 2, 1, 2, 3), None, 2, 3, 2, 2)),
    "convolution in 3d": of_volume(lambda x: F.conv3d(x, taps(x, 1, 1, 3, 2, 3), padding=1)),
    "pointwise convolution": of_pictures(lambda x: F.conv2d(x, taps(x, 2, 2, 1, 1), None, (1, 2))),
    "transposed convolution": of_pictures(
        lambda x: F.conv_transpose2d(x, taps(x, 2, 1, 3, 3), None, (2, 1), 1, (1, 0))
    ),
    "max pool in 2d": lambda x: with_places(*F.max_pool2d(x, 3, 2, 1, 1, True, True)),
    "max pool of nothing": lambda x: F.max_pool2d(x - math.inf, 3, 2, 1, 1, True, True)[1].float(),
    "sum pool in 3d": of_volume(
        lambda x: F.avg_pool3d(F.pad(x, (1, 1) * 3), 2, 2, 0, True, True, 1)
    ),
    "global pool": lambda x: x + with_places(*F.max_pool1d(x, x.size(2), return_indices=True)),
    "adaptive pool": lambda x: with_places(*F.adaptive_max_pool2d(x, (3, 2), True)),
    "upsample": lambda x: F.interpolate(x, scale_factor=2),
    "search": lambda x: torch.searchsorted(x.sort(2).values.contiguous(), x.contiguous()).float(),
    "loop": lambda x: torch.special.hermite_polynomial_he(x, positions(x) % 4),
    "merged matmul": merged(lambda x: x @ (x.t() @ x).sign()),
    "merged cumsum": merged(lambda x: x.cumsum(0) + x.argmax(0)),
    "merged sort": merged(lambda x: sum(x.sort(stable=True, dim=0))),
    "merged flip": merged(lambda x: x.flip(0)),
    "merged shift": merged(lambda x: torch.cat([x[1:], x[:1]])),
    "merged update": merged(lambda x: assign(x, slice(1, None), x[:-1])),
    "merged gather": merged(lambda x: x.gather(0, positions(x * 5))),
    "merged scatter": merged(lambda x: x.index_add(0, positions(x * 5)[:, 0], x)),
}

# These round, so they only end a chain.
ENDS = {
    "softmax": lambda x: x.softmax(1) * x + x.log_softmax(0),
    "moments": lambda x: x.mean(0) + x.var(0, correction=0) + x.norm(),
    "layer norm": lambda x: F.layer_norm(x + torch.arange(x.size(2), device=x.device), x.shape[1:]),
    "loss": lambda x: F.cross_entropy(x.flatten(0, 1), positions(x, 2)[..., 0].flatten()),
    "log cumsum exp": lambda x: x.logcumsumexp(1),
    "fourier": lambda x: torch.fft.irfft(torch.fft.rfft(fixed(x)) * 1j),
    "trained convolution": lambda x: F.conv1d(
        fixed(x).view(-1, 1, 4), fixed(x).mean((0, 1)).view(2, 1, 2)
    ),
    "trained convolution in 2d": of_pictures(
        lambda x: F.conv2d(x, taps(x, 2, 1, 3, 2) * x.mean(), None, 2, 2, (1, 2), 2) / 4
    ),
    "trained transposed convolution": of_pictures(
        lambda x: F.conv_transpose2d(x, taps(x, 2, 2, 3, 3) * x.mean(), None, 2, 1, 1) / 4
    ),
    "pools": lambda x: F.max_pool2d(x, 3, 2, 1) * F.avg_pool2d(x, 3, 2, 1, False, False),
    "resampling": of_pictures(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear")),
    "norms": of_pictures(
        lambda x: F.group_norm(x, 1) + F.batch_norm(x, None, None, training=True, eps=0.1)
    ),
    "solve": lambda x: torch.linalg.solve(
        fixed(x).mT @ fixed(x) + torch.eye(4, device=x.device), fixed(x).mT
    ),
    "attention": attention,
    "causal attention": lambda x: attention(x, is_causal=True),
    "masked attention": lambda x: attention(x, attn_mask=(x @ x.mT)[:, None] >= 0),
    "merged attention": lambda x: attention(x.flatten(0, 1)[None], is_causal=True),
}


def small(x):
    return x.remainder(7) - 3


def with_gradient(end, x):
    x = x.detach().requires_grad_()
    y = end(x)
    return y, torch.autograd.grad(y.sin().sum(), x)[0]


def check(program, sizes, **tolerance):
    with padding("poisoned"), counting() as grown:
        for shape in sizes:
            compare(program, torch.randint(-3, 4, shape).float(), **tolerance)
    return grown["padded_executions"]


SIZES = [(3, 5, 7), (4, 9, 6), (5, 7, 11), (2, 12, 9)]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize("name", STEPS)
def test_each_step(name):
    assert check(lambda device, x: STEPS[name](x), SIZES, **EXACT) >= 2


@pytest.mark.parametrize("name", ENDS)
def test_each_end_with_its_gradient(name):
    assert check(lambda device, x: with_gradient(ENDS[name], x), SIZES, **CLOSE) >= 3


def after_a_loop(op):
    """Each size is then a new structure, whose pattern comes from the classes of its sizes."""
    return lambda device, x: op(torch.stack([x[:, step] for step in range(x.size(1))], 1))


@pytest.mark.parametrize(
    "name", [x if "merged" in x else pytest.param(x, marks=pytest.mark.slow) for x in STEPS]
)
def test_each_step_after_a_loop(name, unverified):
    assert check(after_a_loop(STEPS[name]), SIZES, **EXACT) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ENDS)
def test_each_end_after_a_loop(name, unverified):
    assert check(after_a_loop(lambda x: with_gradient(ENDS[name], x)), SIZES, **CLOSE) >= 2


def check_random_program(seed):
    rng = random.Random(seed)
    steps = rng.choices(list(STEPS), k=rng.randint(2, 5))
    end = rng.choice(list(ENDS))
    cut_after = rng.randrange(2 * len(steps))

    def program(device, x):
        results = []
        for number, name in enumerate(steps):
            x = small(STEPS[name](x))
            results.append(x)
            if number == cut_after:
                torch.tpu.synchronize()
        return results, with_gradient(ENDS[end], x)

    # Some axes keep their size, some move together, and some by themselves.
    choices = [[rng.randint(2, 9) for _ in range(6)] for _ in range(3)] + [[4] * 6]
    sizes = list(zip(choices[0], rng.choice(choices), rng.choice(choices), strict=True))
    check(program, sizes, **CLOSE)


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed, unverified):
    check_random_program(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 300))
def test_many_random_programs(seed, unverified):
    check_random_program(seed)


def test_a_small_window_anywhere_in_a_large_tensor():
    def program(device, x, start, rows, columns):
        x[start : start + rows, -columns:] = 2 * x[-rows:, start : start + columns] + 1
        return x

    with padding("poisoned"), counting() as grown:
        for size, start, rows, columns in [
            *[(200, 7, 3, 4), (230, 11, 5, 2), (256, 250, 6, 6), (256, 0, 9, 3)],
            *[(255, 244, 11, 5), (256, 241, 2, 15), (250, 240, 1, 1)],
        ]:
            at = functools.partial(program, start=start, rows=rows, columns=columns)
            compare(at, torch.randn(size, size), **EXACT)
    assert grown["padded_executions"] >= 5


def test_a_loop_of_small_padded_writes_goes_many_turns_to_a_launch():
    for length, width in ((2000, 5), (1900, 4)):
        x, rows = torch.zeros(length, width, device="tpu"), torch.rand(400, width).to("tpu")
        with counting() as grown:
            for i in range(400):
                x[i * 7 % length : i * 7 % length + width - 2] = rows[i]
            x.cpu()
    assert grown["padded_executions"] == 1 and grown["launches"] < 200


def test_sorting_keeps_nan_and_infinity_ahead_of_the_padding():
    def program(device, x):
        x = x / (x + 1).sign().abs() * (x != 2) / (x != 2)
        return [x.sort(stable=True, dim=1, descending=down) for down in (False, True)]

    assert check(program, SIZES, equal_nan=True, **EXACT) >= 3


def test_random_numbers_are_those_of_exact_programs():
    def draw(mode):
        forget_programs()
        torch.manual_seed(0)
        with padding(mode), counting() as grown:
            draws = [
                to_host([x := torch.rand(shape, device="tpu"), x[0].multinomial(2), F.dropout(x)])
                for shape in SIZES
            ]
        return draws, grown["padded_executions"]

    (padded, padded_runs), (exact, exact_runs) = draw("poisoned"), draw("off")
    assert (padded_runs, exact_runs) == (3, 0)
    torch.testing.assert_close(padded, exact, **EXACT)


def test_index_errors_are_about_the_real_size():
    with padding("poisoned"):
        for size in (5, 6, 7, 8):
            table, index = torch.arange(size).to("tpu"), torch.arange(size).to("tpu")
            assert table[index + 0].tolist() == table[index + -size].tolist() == list(range(size))
            with pytest.raises(IndexError):
                table[index + 1].cpu()


def test_shapes_text_and_files_show_only_the_elements():
    with padding("poisoned"), counting() as grown:
        for shape in SIZES:
            host = torch.randint(9, shape)
            x = host.to("tpu") + 1
            file = io.BytesIO()
            torch.save(x, file)
            assert (x.shape, x.stride()) == (host.shape, host.stride())
            assert x.untyped_storage().nbytes() == host.nbytes
            assert repr(x).split() == (repr(host + 1)[:-1] + ", device='tpu:0')").split()
            assert torch.equal(
                torch.load(io.BytesIO(file.getvalue()), map_location="cpu"), host + 1
            )
    assert grown["padded_executions"] > 0
