"""Mistakes raise at the call, with the type that PyTorch uses; missing ops are visible."""

import pytest
import torch
import torch.nn.functional as F
from support import counting, run_python

MISTAKES = {
    "broadcast": lambda x: x + x.t(),
    "matmul sizes": lambda x: x @ x,
    "matmul dtypes": lambda x: x @ x.t().double(),
    "addmm dtypes": lambda x: torch.addmm(x[:, :2].double(), x, x.t()),
    "bmm dtypes": lambda x: torch.bmm(x[None], x.t()[None].double()),
    "dot sizes": lambda x: x[0].dot(x[:, 0]),
    "view": lambda x: x.view(4),
    "view of a transpose": lambda x: x.t().view(6),
    "dimension": lambda x: x.sum(2),
    "repeated dimension": lambda x: x.var((0, 0)),
    "select": lambda x: x[2],
    "cat": lambda x: torch.cat([x, x.t()]),
    "cast in place": lambda x: x.long().add_(0.5),
    "grow in place": lambda x: x[0].add_(x),
    "out dtype": lambda x: torch.mm(x, x.t(), out=x.new_empty(0, dtype=torch.int64)),
    "bitwise float": lambda x: x & x,
    "softmax of integers": lambda x: x.long().softmax(0),
    "mean of integers": lambda x: x.long().mean(),
    "negate bool": lambda x: -x.bool(),
    "float index": lambda x: x[x],
    "too many indices": lambda x: x[x.long(), x.long(), x.long()],
    "mask shape": lambda x: x[x.t() > 0],
    "indices that do not broadcast": lambda x: x[x[0].long(), x[:, 0].long()],
    "index put shape": lambda x: x.index_put_((x[0].long(),), x.t()),
    "embedding dtype": lambda x: F.embedding(x, x),
    "layer norm shape": lambda x: F.layer_norm(x, (2,)),
    "loss batch": lambda x: F.cross_entropy(x, x[0].long()),
    "attention features": lambda x: F.scaled_dot_product_attention(
        x[None, None], x.t()[None, None], x.t()[None, None]
    ),
    "overflowing fill": lambda x: x.byte().fill_(300),
    "overflowing bounds": lambda x: x.char().clamp(0, 1000),
    "overflowing least": lambda x: x.char().clamp_min(-1000),
    "overflowing greatest": lambda x: x.short().clamp_max(1 << 20),
    "overflowing hardtanh": lambda x: F.hardtanh(x.char(), 0, 1000),
    "overflowing threshold": lambda x: F.threshold(x.char(), 1, 1000),
    "class weights of an image": lambda x: F.nll_loss(
        x.view(1, 2, 1, 3), x[:1, None].long(), weight=x[0]
    ),
    "masked fill with floats": lambda x: x.masked_fill(x, 1),
    "max of nothing": lambda x: x[:0].max(),
    "topk": lambda x: x.topk(4),
    "negative size": lambda x: x.new_empty(-1),
    "item": lambda x: x.item(),
    "probability": lambda x: x.bernoulli_(2),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_at_the_call_as_on_the_cpu(name):
    with pytest.raises(Exception) as on_cpu:
        MISTAKES[name](torch.ones(2, 3))
    x = torch.ones(2, 3).to("tpu")
    with counting() as grown, pytest.raises(on_cpu.type):
        MISTAKES[name](x)
    assert grown["executions"] == 0


@pytest.mark.parametrize(
    "mix",
    [
        lambda tpu, cpu: tpu + cpu,
        lambda tpu, cpu: cpu @ tpu,
        lambda tpu, cpu: torch.cat([tpu, cpu]),
        lambda tpu, cpu: torch.add(tpu, tpu, out=cpu),
        lambda tpu, cpu: cpu[0, 0].add_(tpu[0, 0]),
        lambda tpu, cpu: F.embedding(cpu.long(), tpu),
        lambda tpu, cpu: cpu[tpu.long()],
        lambda tpu, cpu: torch.take(tpu, cpu.long()),
    ],
)
def test_mixing_devices_raises(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(2, 2, device="tpu"), torch.ones(2, 2))


def test_arguments_that_would_be_read_out_of_bounds_raise():
    """These ops leave such checks to their callers, so the CPU is no guide."""
    aten, x = torch.ops.aten, torch.ones(1, 2, 4, 8, device="tpu")
    with pytest.raises(RuntimeError, match=r"native_batch_norm_backward.*got None"):
        aten.native_batch_norm_backward(x, x, *[None] * 5, True, 1e-5, [True, False, False])
    with pytest.raises(RuntimeError, match="same dtype"):
        aten._scaled_dot_product_fused_attention_overrideable(x, x.half(), x.half())


@pytest.mark.parametrize("size", [0, 1])
def test_masked_scatter_needs_enough_elements(size):
    x = torch.ones(2, device="tpu")
    with pytest.raises(RuntimeError, match="masked_scatter"):
        x.masked_scatter(x > 0, x[:size]).cpu()


def test_a_device_that_does_not_exist_raises():
    with pytest.raises(RuntimeError, match="no tpu:7"):
        torch.ones(1, device="tpu:7")


def test_unsupported_dtypes_raise():
    with pytest.raises(NotImplementedError, match="dtype"):
        torch.empty(2, dtype=torch.bits8, device="tpu")


def test_the_fallback_can_be_forbidden():
    with pytest.raises(NotImplementedError, match=r"aten::linalg_eig.*TORCH_TPU_FALLBACK"):
        torch.linalg.eig(torch.ones(2, 2, device="tpu"))


def test_the_fallback_is_counted_and_warns_once():
    script = """
import torch, warnings
x = torch.randn(3, 3)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        torch.testing.assert_close(torch.linalg.eig(x.to("tpu"))[0].cpu(), torch.linalg.eig(x)[0])
assert torch.tpu.metrics()["cpu_fallbacks"] == 2
assert ["aten::linalg_eig" in str(warning.message) for warning in caught] == [True]
"""
    run_python(script, TORCH_TPU_FALLBACK=" Warn ")


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_the_fallback_writes_through_views_and_follows_the_device_generator(monkeypatch):
    monkeypatch.setenv("TORCH_TPU_FALLBACK", "warn")
    library = torch.library.Library("host_only", "DEF")
    library.define("draw_(Tensor(a!) self, *, Generator? generator=None) -> Tensor(a!)")
    library.impl("draw_", lambda x, generator: x.uniform_(1, 2, generator=generator), "CPU")

    def draw(seed):
        torch.tpu.manual_seed(seed)
        x = torch.zeros(2, 50, device="tpu")
        torch.ops.host_only.draw_(x[1])
        return x.cpu()

    first, again, other = draw(0), draw(0), draw(1)
    assert not first[0].any() and first[1].all()
    assert torch.equal(first, again) and not torch.equal(first, other)
