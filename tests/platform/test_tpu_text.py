"""The text that a TPU would get: that faults in it are caught, and that it has no slow forms."""

import math
import pathlib
import re

import pytest
import tiny_models
import torch
import torch.nn.functional as F
import tpu_text
import transformers as hf
from support import compare, forget_programs, run_python


def text_of(program):
    torch.tpu.synchronize()
    forget_programs()
    with tpu_text.checking() as texts:
        kept = program()
        torch.tpu.synchronize()
        del kept
    return texts


def lines_of(texts, op):
    return [line for text in texts for line in text.splitlines() if f'"stablehlo.{op}"' in line]


def moved_one_by_one(texts):
    """The most single elements that any gather or scatter moves."""
    single = re.findall(
        r"(?:offset|update_window)_dims = \[\].* : \(tensor<\S+, tensor<((?:\d+x)+)", "".join(texts)
    )
    return max((math.prod(map(int, sizes.split("x")[:-2])) for sizes in single), default=0)


def on_device(*shape, dtype=torch.float32):
    return torch.randn(shape).to("tpu", dtype)


def test_a_wrong_size_is_caught():
    x = on_device(3, 5)
    (text,) = text_of(lambda: x @ x.T)
    with pytest.raises(Exception, match="inferred"):
        tpu_text.verify([text.replace("3x3xf32", "3x4xf32")])


def test_a_wrong_mosaic_kernel_is_caught(tmp_path):
    from jax.extend.mlir import ir
    from jax.interpreters import mlir

    x = torch.randn(1, 1, 1024, 128)
    torch.tpu.export_stablehlo(F.scaled_dot_product_attention, [x, x, x], tmp_path / "a.mlir")
    with mlir.make_ir_context():
        (body,) = tpu_text.mosaic_kernels(ir.Module.parse((tmp_path / "a.mlir").read_text()))
    tpu_text.verify_kernel(body)
    with tpu_text.mosaic_module(body) as module:
        ops = []
        module.operation.walk(lambda op: ops.append(op) or ir.WalkResult.ADVANCE)
        product = next(op for op in ops if op.name == "tpu.matmul")
        product.operands[2] = product.operands[0]
        with pytest.raises(ir.MLIRError):
            module.operation.verify()


def swin():
    config = hf.SwinConfig(image_size=32, embed_dim=16, depths=[2], num_heads=[2], window_size=4)
    return hf.SwinModel(config), torch.randn(4, 3, 32, 32).bfloat16()


def deberta():
    sizes = {
        "hidden_size": 32,
        "num_attention_heads": 4,
        "intermediate_size": 32,
        "vocab_size": 512,
    }
    config = hf.DebertaV2Config(
        **sizes,
        num_hidden_layers=1,
        relative_attention=True,
        pos_att_type=["c2p", "p2c"],
        position_buckets=8,
    )
    return hf.DebertaV2Model(config), tiny_models.tokens(4, 32)


def gpt2():
    return tiny_models.gpt2(dropout=0.1), tiny_models.tokens(4, 32)


@pytest.mark.parametrize("build", [gpt2, swin, deberta])
def test_a_bfloat16_step_has_no_slow_product_or_gather(build):
    model, x = build()
    model, x = model.to("tpu", torch.bfloat16).train(), x.to("tpu")
    texts = text_of(lambda: model(x)[0].square().mean().backward())
    products = lines_of(texts, "dot_general") + lines_of(texts, "convolution")
    assert products and not [line for line in products if "HIGHEST" in line]
    # The scores of a batch are 16 times as many.
    assert moved_one_by_one(texts) <= 32 * 32


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("repeated", [(0,), (1,), (2,), (0, 2), (0, 1, 2)])
def test_an_index_that_repeats_moves_slices(dim, repeated):
    def program(_, x, index):
        index = index.expand(x.shape)
        return x.gather(dim, index), x.scatter_add(dim, index, x.sin())

    x = torch.randn(4, 5, 6)
    index = torch.randint(4, [1 if axis in repeated else n for axis, n in enumerate(x.shape)])
    texts = text_of(lambda: compare(program, x, index))
    assert (moved_one_by_one(texts) > 0) == (repeated == (dim,))


def test_adamw_takes_its_numbers_in_one_buffer_and_little_arithmetic():
    weights = [on_device(8 + i, 4).requires_grad_() for i in range(4)]
    optimizer = torch.optim.AdamW(weights)
    for x in weights:
        x.grad = on_device(*x.shape)
    optimizer.step()
    (text,) = text_of(optimizer.step)
    assert text.splitlines()[1].count("%arg") == 4 * len(weights) + 1
    arithmetic = re.findall(r'"stablehlo.(?!broadcast).* -> tensor<8x4xf32>', text)
    assert len(arithmetic) <= 16


def test_nearest_upsampling_is_a_broadcast():
    def program(_, x):
        y = F.interpolate(x.requires_grad_(), scale_factor=2)
        return y, torch.autograd.grad(y.sin().sum(), x)

    texts = text_of(lambda: compare(program, torch.randn(2, 3, 5, 4)))
    assert texts and not lines_of(texts, "gather") + lines_of(texts, "scatter")


@pytest.mark.parametrize(("allows_tf32", "precision"), [(True, "HIGH>"), (False, "HIGHEST>")])
def test_convolutions_follow_the_switch_for_tf32(allows_tf32, precision):
    x = on_device(2, 2, 4, 4)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allows_tf32):
        (line,) = lines_of(text_of(lambda: F.conv2d(x, x)), "convolution")
    assert precision in line


def test_the_chips_own_generator_can_be_chosen():
    script = """
        import pathlib, sys, torch
        sys.path.insert(0, sys.argv[1])
        import tpu_text

        def draw(length):
            torch.manual_seed(1)
            x = torch.ones(50, length).to("tpu")
            return torch.stack([torch.rand_like(x), torch.rand_like(x)]).cpu()

        with tpu_text.checking() as texts:
            first = draw(100)
        assert "rng_bit_generator" in texts[0]
        assert abs(first.mean() - 0.5) < 0.02 and first.unique().numel() > 9900
        for length in (97, 105, 110, 120):
            draw(length)
        before = torch.tpu.metrics()
        padded = draw(103)
        assert torch.tpu.metrics()["padded_executions"] > before["padded_executions"]
        assert torch.equal(padded[..., :100], first)
    """
    run_python(script, pathlib.Path(__file__).parents[1], TORCH_TPU_RANDOM="Chip")
