"""8-bit products and models, and the layouts that the device refuses."""

import pytest
import tiny_models
import torch
from support import EXACT, compare, run_python

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32]


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def test_integer_product_accumulates_in_32_bits():
    compare(lambda device, a, b: torch._int_mm(a, b), int8(24, 512), int8(512, 16), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weight_only_product(dtype):
    x, weight, scales = torch.randn(3, 64).to(dtype), int8(16, 64), (torch.rand(16) / 99).to(dtype)
    actual = torch._weight_int8pack_mm(x.to("tpu"), weight.to("tpu"), scales.to("tpu"))
    exact = x.double() @ weight.double().T * scales.double()
    torch.testing.assert_close(actual.cpu(), exact.to(dtype))


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("dtype", FLOAT8[:2])
def test_scaled_product(dtype, by_rows):
    a, b = torch.randn(16, 32).to(dtype), torch.randn(48, 32).to(FLOAT8[0])
    left, right = (torch.rand(16, 1), torch.rand(1, 48)) if by_rows else torch.rand(2)
    operands = [x.to("tpu") for x in (a, b.T, left, right)]
    actual = torch._scaled_mm(*operands, out_dtype=torch.float32)
    torch.testing.assert_close(actual.cpu(), a.float() @ b.float().T * left * right)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_rounds_and_moves_as_on_the_cpu(dtype):
    def program(device, x):
        narrow = x.to(dtype)
        return torch.cat([narrow.T, narrow[:2].T], 1).float(), narrow.view(torch.uint8)

    compare(program, torch.randn(40, 50) * torch.logspace(-4, 1.5, 50), **EXACT)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_narrow_integers_wrap_and_promote(dtype):
    def program(device, a, b):
        return (
            a * b,
            a - b,
            a // b,
            a % b,
            a >> 2,
            a.sum(),
            a.cumsum(0),
            a.sort(stable=True)[:],
            a @ b.T,
        )

    compare(program, int8(9, 7).to(dtype), (int8(9, 7) | 1).to(dtype), **EXACT)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_wide_unsigned_integers_convert_and_compare(dtype):
    def program(device, x):
        y = x.to(dtype)
        return y.T.contiguous(), y.double(), y == y[0], y * y

    compare(program, torch.randint(1 << 40, (5, 6)), **EXACT)


@pytest.mark.parametrize("channels", [None, 1])
def test_learned_fake_quantisation(channels):
    def program(device, *inputs):
        inputs = [x.requires_grad_() for x in inputs]
        if channels is None:
            y = torch._fake_quantize_learnable_per_tensor_affine(*inputs, -8, 7, 0.5)
        else:
            y = torch._fake_quantize_learnable_per_channel_affine(*inputs, channels, -8, 7, 0.5)
        return y, torch.autograd.grad(y.sin().sum(), inputs)

    count = 1 if channels is None else 5
    compare(program, torch.randn(9, 5), torch.rand(count) / 5 + 0.1, torch.randn(count) * 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["activation", "weight"])
def test_the_observers_of_quantisation_aware_training(kind):
    def program(device, observer, batches):
        outputs = [observer(x) for x in batches[:3]]
        observer.disable_observer()
        return outputs, observer(batches[3]), list(observer.buffers())

    observer = getattr(torch.ao.quantization.get_default_qat_qconfig("x86"), kind)()
    compare(program, observer, torch.randn(4, 6, 20))


def test_torchaos_int8_llama():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def program(device, model, tokens):
        quantize_(model, Int8WeightOnlyConfig())
        assert model.lm_head.weight.qdata.dtype == torch.int8
        with torch.no_grad():
            return model(tokens).logits, model.generate(tokens, max_new_tokens=4)

    compare(program, tiny_models.llama().eval(), tiny_models.tokens(2, 6), atol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_qint_tensors_are_moved_and_viewed_and_computed_with_on_the_host(monkeypatch):
    x = torch.randn(3, 4)
    by_rows = torch.quantize_per_channel(x, torch.rand(3), torch.arange(3), 0, torch.quint8)
    whole = torch.quantize_per_tensor(x, 0.1, 2, torch.qint8)
    for host in (whole, by_rows):
        assert host.to("tpu").clone().cpu().equal(host)
    compare(lambda _, q: q.t()[1:].int_repr(), whole)
    monkeypatch.setenv("TORCH_TPU_FALLBACK", "warn")
    compare(lambda _, x: torch.quantize_per_tensor(x, 0.1, 2, torch.qint8).relu_().dequantize(), x)


def test_another_layout_may_be_the_first_use_of_the_device():
    child = run_python("import torch; print(torch.eye(3).to_sparse_csr().to('tpu').sum().item())")
    assert child.stdout == "3.0\n"
