"""JAX's megablox kernels as a differentiable op."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

from torch_tpu._internal.pallas import jax_op

_ROWS = 128


def _tiling(_: int, depth: int, columns: int) -> tuple[int, int, int]:
    return _ROWS, min(depth + -depth % 128, 512), min(columns + -columns % 128, 512)


def _in_whole_tiles(rows: jax.Array) -> jax.Array:
    return jnp.pad(rows, ((0, -len(rows) % _ROWS), (0, 0)))


def _product(rows: jax.Array, weight: jax.Array, sizes: jax.Array, transposed: bool) -> jax.Array:
    result = gmm(
        _in_whole_tiles(rows), weight, sizes, rows.dtype, _tiling, transpose_rhs=transposed
    )
    # The kernel never writes the rows after the last group.
    return jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), result[: len(rows)], 0)


def _weight_grad(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
    result: jax.Array = tgmm(
        _in_whole_tiles(left).T, _in_whole_tiles(right), sizes, left.dtype, _tiling
    )
    return result


ragged_linear = jax_op("open_torch_tpu_experts::ragged_linear", _product)
weight_grad = jax_op("open_torch_tpu_experts::weight_grad", _weight_grad)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.transposed = inputs[3]


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    rows, weight, sizes = ctx.saved_tensors
    factors = (grad, rows) if ctx.transposed else (rows, grad)
    return (
        ragged_linear(grad, weight, sizes, not ctx.transposed),
        weight_grad(*factors, sizes),
        None,
        None,
    )


ragged_linear.register_autograd(_backward, setup_context=_save)
