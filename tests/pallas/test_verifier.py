"""Each of the verifier's findings, from a planted fault."""

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental import pallas as pl
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from torch.tpu.pallas import jax_op, verifier

from torch_tpu._internal.pallas import custom_jax_kernel

Category = verifier.FindingCategory


def product(x: jax.Array, y: jax.Array, rows: int = 8) -> jax.Array:
    def kernel(x, y, result):
        result[...] = x[...] * y[...]

    block = pl.BlockSpec((rows, 128), lambda i: (i, 0))
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(
        kernel, shape, grid=(len(x) // rows,), in_specs=[block] * 2, out_specs=block
    )(x, y)


def found(target, *args, **options):
    report = verifier.verify(target, args or (torch.ones(24, 128), torch.ones(24, 128)), **options)
    assert report.passed == (not report.findings), report
    return {finding.category for finding in report.findings}


def test_donation():
    op = jax_op("verified::donating", product, donate_argnums=[-3])
    weight = torch.nn.Parameter(torch.ones(24, 128), requires_grad=False)
    assert found(op) == found(lambda x, y: op(x + 1, weight) + x) == set()
    assert found(lambda x, y: op(x, y) + x[0]) == {Category.USE_AFTER_DONATE}
    assert found(lambda x, y: (op(x, y), x)) == {Category.USE_AFTER_DONATE}
    assert found(lambda x, y: op(x, x.view(24, 128))) == {Category.ALIASED_DONOR_INPUTS}
    assert found(lambda x, y: op(weight, y)) == {Category.DONATED_PARAMETER}
    saving = torch.ones(24, 128, requires_grad=True)
    assert found(lambda x, y: x * saving + op(x, y)) == {Category.USE_AFTER_DONATE}
    with pytest.raises(verifier.VerificationError, match=r"test_verifier.py:\d+: error") as raised:
        verifier.verify(lambda x: op(x, x), torch.ones(24, 128)).raise_for_errors()
    assert not raised.value.report.passed


def test_lowering_and_contracts():
    op, x = jax_op("verified::plain", product), torch.ones(24, 128)
    assert found(op, x, x, 3) == {Category.LOWERING_FAILURE}
    array = jax.ShapeDtypeStruct((24, 128), jnp.float32)
    assert found(product, array, array) == set()
    assert found(product, array, array, 3) == {Category.LOWERING_FAILURE}
    op.register_fake(lambda x, y, rows=8: x.new_empty(1))
    assert found(op) == {Category.FAKE_KERNEL_MISMATCH}
    mesh = AbstractMesh((2,), ("a",))
    sharded = jax_op("verified::sharded", product, mesh=mesh, input_partition_specs=[P("b"), P()])
    assert found(sharded) == {Category.PARTITION_SPEC_MISMATCH}


@pytest.mark.parametrize("factor", [1, 1.5])
def test_gradients(factor):
    op = jax_op(f"verified::differentiable{int(factor * 10)}", product)
    op.register_autograd(
        lambda ctx, grad: (grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0] * factor, None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2]),
    )
    assert found(op) == (set() if factor == 1 else {Category.AUTOGRAD_PARITY_MISMATCH})
    assert found(op, mode=verifier.VerificationMode.STATIC) == set()


def test_a_function_with_no_op_around_it():
    @custom_jax_kernel(static_argnums=(1,), input_output_aliases={0: 0})
    def scaled(x, factor):
        return x * factor, {"total": x.sum()}

    x = torch.ones(3, device="tpu")
    assert scaled(x, 2)[1]["total"].item() == 3 and x.tolist() == [2, 2, 2]
