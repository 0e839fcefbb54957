"""Kernels run interpreted here, and every program is also compiled through Mosaic for v6e-1."""

import itertools

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from support import compare, counting, padding, run_python
from torch.testing import assert_close

from torch_tpu._internal.pallas import jax_op

numbers = itertools.count()


def op_of(function, **options):
    return jax_op(f"test::op{next(numbers)}", function, **options)


def axpy(x: jax.Array, y: jax.Array, factor: float = 2.0, rows: int = 8) -> jax.Array:
    def kernel(x, y, result):
        result[...] = factor * x[...] + y[...]

    block = pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(
        kernel, shape, grid=(len(x) // rows,), in_specs=[block] * 2, out_specs=block
    )(x, y)


@pytest.fixture(scope="module")
def differentiable():
    op = op_of(axpy)

    def save(ctx, inputs, output):
        ctx.factor = inputs[2]

    def backward(ctx, grad):
        return op(grad, torch.zeros_like(grad), ctx.factor), grad, None, None

    op.register_autograd(backward, setup_context=save)
    return op


@pytest.mark.parametrize("compiled", [False, True])
def test_a_kernel_is_one_program_with_its_neighbours(differentiable, compiled, fresh_dynamo):
    def program(x):
        return differentiable(x.sin(), x, 3.0).cos().sum()

    x = torch.randn(16, 128)
    on_device = x.to("tpu").requires_grad_()
    with counting() as grown:
        result = (torch.compile(program, fullgraph=True) if compiled else program)(on_device)
        assert_close(result.cpu(), (3 * x.sin() + x).cos().sum(), rtol=1e-4, atol=1e-4)
    assert grown["executions"] == 1
    result.backward()
    assert_close(on_device.grad.cpu(), -(3 * x.sin() + x).sin() * (3 * x.cos() + 1))


def test_the_tpu_form_is_a_mosaic_kernel(differentiable, tmp_path):
    torch.tpu.export_stablehlo(differentiable, [torch.ones(8, 128)] * 2, tmp_path / "axpy.mlir")
    assert "tpu_custom_call" in (tmp_path / "axpy.mlir").read_text()


def test_sizes_may_change(differentiable, fresh_dynamo, unverified):
    for form in (differentiable, torch.compile(lambda x, y: differentiable(x, y), dynamic=True)):
        for rows in (8, 16, 24):
            x = torch.randn(rows, 128)
            assert_close(form(x.to("tpu"), x.to("tpu")).cpu(), 3 * x)


def test_a_jax_function_with_every_kind_of_argument():
    @torch.tpu.pallas.jax_op("test::everything")
    def everything(
        parts: list[jax.Array],
        offset: jax.Array | None,
        unused: jax.Array,
        axes: tuple[int, ...],
        dtype: jnp.dtype,
        *,
        how: str = "sum",
    ) -> tuple[jax.Array, jax.Array]:
        joined = jax.jit(jnp.concatenate)(parts) + (0 if offset is None else offset)
        return getattr(joined, how)(axes).astype(dtype), joined > 1

    x = torch.arange(6).reshape(2, 3) + 2**40
    y = x.to("tpu")
    total, _ = everything([y, y.flip(0)], None, y, (0,), torch.int64)
    peak, flags = everything([y.T], y[0, 0], y, (0, 1), torch.float32, how="max")
    assert_close([total.cpu(), peak.cpu()], [2 * x.sum(0), torch.tensor(2.0**41)])
    assert flags.shape == (3, 2) and flags.all()


def test_a_kernel_may_ask_about_the_chip_and_use_its_memories():
    def doubled(x: jax.Array) -> jax.Array:
        lanes = pltpu.get_tpu_info().num_lanes

        def kernel(x, result, scratch):
            pltpu.sync_copy(x, scratch)
            result[...] = scratch[...] * lanes

        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
            scratch_shapes=[pltpu.VMEM(x.shape, x.dtype)],
        )(x)

    assert op_of(doubled)(torch.ones(8, 128, device="tpu")).unique().tolist() == [128]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_donated_buffer_is_reused_and_its_tensor_says_so(compiled, fresh_dynamo):
    def stamp(cache: jax.Array, row: jax.Array) -> jax.Array:
        return cache.at[3].set(row)

    op = op_of(stamp, donate_argnums=(0,))
    form = torch.compile(lambda cache, row: op(cache, row), fullgraph=True) if compiled else op
    cache, row = torch.zeros(1024, 128).to("tpu"), torch.ones(128).to("tpu")
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    assert form(cache, row).cpu().sum() == 128
    assert torch.tpu.max_memory_allocated() - before < 1024 * 128
    with pytest.raises(RuntimeError, match="was donated to a kernel"):
        cache.cpu()


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    script = """
    import jax, torch
    from jax.experimental import pallas as pl

    @torch.tpu.pallas.jax_op("my::double")
    def double(x: jax.Array) -> jax.Array:
        def kernel(x, result):
            result[...] = 2 * x[...]
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    total = double(torch.ones(8, 128, device="tpu")).sum().item()
    print(total, torch.tpu.metrics()["compilations"], jax.config.jax_platforms)
    """
    settings = {"TORCH_TPU_CACHE_DIR": tmp_path / "cache", "JAX_PLATFORMS": None}
    runs = [run_python(script, **settings).stdout for _ in range(2)]
    assert runs == ["2048.0 1 cpu\n", "2048.0 0 cpu\n"]


def test_a_bad_block_shape_is_named(differentiable):
    x = torch.ones(12, 128, device="tpu")
    with pytest.raises(ValueError, match=r"(?s)cannot export test::op\d+ for a TPU.*block shape"):
        differentiable(x, x, 1.0, 3)


def test_bad_annotations_are_named():
    def bare(x) -> jax.Array: ...
    def no_result(x: jax.Array): ...
    def odd(x: jax.Array, table: dict) -> jax.Array: ...
    def two(x: jax.Array) -> jax.Array:
        return x, x

    for function, cause in [(bare, "`x` must be annotated"), (no_result, "result"), (odd, "table")]:
        with pytest.raises(TypeError, match=cause):
            op_of(function)
    with pytest.raises(TypeError, match=r"return 1 array\(s\), but gave 2"):
        op_of(two)(torch.ones(1, device="tpu"))
    with pytest.raises(ValueError, match="donate_argnums has 4"):
        op_of(axpy, donate_argnums=[4])


def test_without_jax_the_extra_is_named():
    script = """
    import sys, torch
    sys.modules["jax"] = None
    torch.tpu.pallas.jax_op("my::op")
    """
    assert "pip install 'open-torch-tpu[pallas]'" in run_python(script, check=False).stderr


def scaled_rows(x: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    def kernel(x, scale, rows, total):
        rows[...] = x[...] * scale[...]
        total[...] = x[...].sum(0, keepdims=True)

    types = [jax.ShapeDtypeStruct(each.shape, x.dtype) for each in (x, scale)]
    return pl.pallas_call(kernel, types)(x, scale)


def around(op, lengths):
    """Gives what each length compiled, for a model with the op in it."""

    def program(device, x, scale):
        x = (x @ x.T).softmax(0) @ x
        rows, total = op(x, scale) if device == "tpu" else (x * scale, x.sum(0, keepdim=True))
        return (rows + total).cumsum(0).tanh()

    counts = []
    for length in lengths:
        with padding("poisoned"), counting() as grown:
            compare(program, torch.randn(length, 128) / 8, torch.randn(1, 128))
        counts.append(grown["blocks_compiled"])
    return counts


def test_a_new_size_compiles_the_kernel_and_not_the_model_around_it(unverified):
    op = torch.tpu.pallas.jax_op("sizes::exact", scaled_rows)
    assert around(op, [9, 10, 11, 16, 10])[2:] == [1, 1, 0]


def test_a_kernel_that_allows_zeros_is_padded(unverified):
    op = torch.tpu.pallas.jax_op("sizes::padded", scaled_rows, padded_dims={"x": 0})
    assert around(op, [9, 10, 11, 16, 13])[2:] == [0, 0, 0]
    assert around(op, [130, 256])[1] == 0


def test_padded_dims_are_checked():
    with pytest.raises(ValueError, match="'y', but the parameters are x, scale"):
        torch.tpu.pallas.jax_op("sizes::unknown", scaled_rows, padded_dims={"y": 0})
    op = torch.tpu.pallas.jax_op("sizes::beyond", scaled_rows, padded_dims={"x": [0, 2]})
    with pytest.raises(IndexError, match="has 2 for `x`, whose rank is 2"):
        op(torch.ones(8, 128, device="tpu"), torch.ones(1, 128, device="tpu"))
