"""Generators and distributions. The seeds are fixed, so the statistical bounds cannot flake."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_settled, programs_built, to_host

N = 200_000


def largest_gap(samples, cdf):
    """The Kolmogorov-Smirnov statistic."""
    levels = cdf(samples.cpu().double().flatten().sort().values)
    return (levels - torch.linspace(0, 1, len(levels), dtype=torch.float64)).abs().max().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_continuous_distributions(dtype, unverified):
    x = torch.empty(400, N // 400, dtype=dtype, device="tpu")
    bound = 2 / math.sqrt(N) + torch.finfo(dtype).eps
    uniform, normal, waits = x.clone().uniform_(-1, 3), x.clone().normal_(1, 2), x.exponential_(3)
    assert uniform.min().item() >= -1 and uniform.max().item() < 3
    assert largest_gap(uniform, lambda v: (v + 1) / 4) < bound
    assert largest_gap(normal, lambda v: torch.special.ndtr((v - 1) / 2)) < bound
    assert largest_gap(waits, lambda v: 1 - torch.exp(-3 * v)) < bound


D = torch.distributions


def gamma_cdf(shape):
    return lambda v: torch.special.gammainc(torch.tensor(shape, dtype=v.dtype), v)


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (lambda x: x.cauchy_(1, 2), D.Cauchy(1.0, 2.0).cdf),
        (lambda x: x.log_normal_(1, 0.5), D.LogNormal(1.0, 0.5).cdf),
        (lambda x: torch.normal(x, x * 3), D.Normal(1.0, 3.0).cdf),
        (lambda x: -F.rrelu(-x, 0.25, 0.75, training=True), lambda v: 2 * v - 0.5),
        (lambda x: D.Gamma(x * 0.3, 1.0).sample(), gamma_cdf(0.3)),
        (lambda x: D.Gamma(x * 40, 1.0).sample(), gamma_cdf(40.0)),
        (lambda x: D.Beta(x * 2, x * 3).sample(), lambda v: 6 * v**2 - 8 * v**3 + 3 * v**4),
    ],
)
def test_rarer_continuous_distributions(draw, cdf):
    assert largest_gap(draw(torch.ones(N, device="tpu")), cdf) < 2 / math.sqrt(N)


@pytest.mark.parametrize(
    ("family", "parameters"),
    [(D.Poisson, [rate]) for rate in (0.5, 9.0, 11.0, 300.0, 1e6)]
    + [(D.Binomial, pair) for pair in ([5.0, 0.3], [60.0, 0.9], [500.0, 0.4], [500.0, 0.7])],
)
def test_counts(family, parameters, unverified):
    samples = family(*(torch.full((N,), value, device="tpu") for value in parameters)).sample()
    observed = torch.tensor(frequencies(samples, 1))
    mass = (
        family(*torch.tensor(parameters).double())
        .log_prob(torch.arange(len(observed)).double())
        .exp()
    )
    assert (observed - mass).cumsum(0).abs().max() < 2 / math.sqrt(N)


def test_counts_at_the_ends_of_their_parameters():
    zeros = torch.zeros(9, device="tpu")
    assert torch.poisson(zeros).tolist() == torch.binomial(zeros + 7, zeros).tolist() == [0] * 9
    assert torch.binomial(zeros + 70, zeros + 1).tolist() == [70] * 9


def test_gamma_samples_have_the_gradient_of_their_mean():
    shape = torch.tensor([0.3, 2.0, 40.0], device="tpu", requires_grad=True)
    D.Gamma(shape, 1.0).rsample((N,)).mean(0).sum().backward()
    assert shape.grad.tolist() == pytest.approx([1, 1, 1], abs=0.01)


@pytest.mark.parametrize("drop", [F.dropout2d, F.alpha_dropout, F.feature_alpha_dropout])
def test_other_dropouts_drop_their_share(drop):
    y = drop(torch.ones(400, N // 400, 1, 2, device="tpu"), 0.3, training=True).cpu()
    assert len(y.unique()) == 2 and (y == y.min()).double().mean() == pytest.approx(0.3, abs=0.005)


def test_complex_normal_has_unit_variance():
    z = torch.randn(N, dtype=torch.complex64, device="tpu").cpu()
    assert z.real.var() == pytest.approx(0.5, abs=0.01) == z.imag.var()
    assert (z.real * z.imag).mean().abs() < 0.01


def frequencies(samples, count):
    return (samples.cpu().flatten().long().bincount(minlength=count) / samples.numel()).tolist()


def test_discrete_distributions():
    near = lambda values: pytest.approx(values, abs=0.005)  # noqa: E731
    assert frequencies(torch.randint(-2, 3, (N,), device="tpu") + 2, 5) == near([0.2] * 5)
    assert frequencies(torch.randint(1 << 62, (N,), device="tpu") >> 60, 4) == near([0.25] * 4)
    flags = torch.empty(N, dtype=torch.bool, device="tpu")
    assert frequencies(flags.random_(), 2) == near([0.5, 0.5])
    assert frequencies(flags.bernoulli_(0.3), 2) == near([0.7, 0.3])
    assert frequencies(torch.full((N,), 0.9, device="tpu").bernoulli(), 2) == near([0.1, 0.9])

    trials = torch.empty(N, device="tpu").geometric_(0.5)
    assert frequencies(trials.clamp(max=3), 4) == near([0, 0.5, 0.25, 0.25])

    weights = torch.tensor([0.0, 1, 0, 3, 4, 0], device="tpu")
    shares = near([0, 0.125, 0, 0.375, 0.5, 0])
    assert frequencies(weights.multinomial(N, replacement=True), 6) == shares
    assert frequencies(weights.expand(N, 6).multinomial(1), 6) == shares
    assert sorted(weights.multinomial(3).tolist()) == [1, 3, 4]

    permutation = torch.randperm(1000, device="tpu").tolist()
    assert sorted(permutation) == list(range(1000)) != permutation


@pytest.mark.parametrize("weights", [[0.0, 0.0], [1.0, -1.0], [1.0, math.nan]])
def test_bad_probabilities_raise(weights):
    with pytest.raises(RuntimeError, match="aten::multinomial: probabilities"):
        torch.tensor(weights, device="tpu").multinomial(1).cpu()


def test_dropout_draws_new_masks_without_recompiling_and_reuses_them_backwards():
    x = torch.ones(1000).to("tpu").requires_grad_()
    masks, counts = set(), []
    for _ in range(4):
        y = F.dropout(x, 0.75)
        (grad,) = torch.autograd.grad(y.sum(), x)
        assert grad.tolist() == y.tolist() and set(y.tolist()) == {0, 4}
        assert 700 < y.tolist().count(0) < 800
        masks.add(tuple(y.tolist()))
        counts.append(programs_built())
    assert len(masks) == 4
    assert_settled(counts, after_step=1)


def test_draws_depend_on_neither_cuts_nor_shape():
    torch.manual_seed(5)
    fused = to_host([torch.rand(12, device="tpu"), torch.randn(12, device="tpu")])
    torch.manual_seed(5)
    apart = [torch.rand(3, 4, device="tpu").cpu(), torch.randn(2, 2, 3, device="tpu").cpu()]
    assert all(torch.equal(a, b.flatten()) for a, b in zip(fused, apart, strict=True))


def test_state_can_be_saved_and_generators_are_independent():
    state = torch.tpu.get_rng_state()
    first = torch.rand(4, device="tpu")
    torch.tpu.set_rng_state(state)
    own = torch.Generator("tpu").manual_seed(9)
    other = torch.rand(4, device="tpu", generator=own)
    assert torch.equal(torch.rand(4, device="tpu"), first) and not torch.equal(other, first)
    assert torch.tpu.initial_seed() == 1234 and own.initial_seed() == 9
    with pytest.raises(RuntimeError, match="16 bytes"):
        torch.tpu.set_rng_state(state[:8])
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(4, device="tpu", generator=torch.Generator())


MASK32, MASK64 = (1 << 32) - 1, (1 << 64) - 1


def threefry(key, counter):
    keys = [*key, key[0] ^ key[1] ^ 0x1BD11BDA]
    x, y = (counter[0] + keys[0]) & MASK32, (counter[1] + keys[1]) & MASK32
    for number, rotation in enumerate(([13, 15, 26, 6, 17, 29, 16, 24] * 3)[:20], start=1):
        x = (x + y) & MASK32
        y = ((y << rotation | y >> (32 - rotation)) & MASK32) ^ x
        if number % 4 == 0:
            step = number // 4
            x, y = (x + keys[step % 3]) & MASK32, (y + keys[(step + 1) % 3] + step) & MASK32
    return x, y


def scramble(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK64
    return x ^ x >> 31


def test_a_saved_state_gives_the_documented_stream():
    assert threefry((0, 0), (0, 0)) == (0x6B200159, 0x99BA4EFE)  # The published test vector.
    seed, offset = 42, 8
    torch.tpu.set_rng_state(torch.tensor([seed, offset]).view(torch.uint8))
    key = scramble((scramble(seed) + (offset + 4) * 0x9E3779B97F4A7C15) & MASK64)
    words = [threefry((key & MASK32, key >> 32), (position, 0)) for position in range(5)]
    assert torch.rand(5, device="tpu").tolist() == [((x ^ y) >> 8) / 2**24 for x, y in words]
