"""Trains a layer through SwiGLU, written with its gradient as two Pallas kernels.

Without a TPU the kernels are interpreted. TORCH_TPU_VERIFY=v6e-1 compiles them for one as well.
"""

from collections.abc import Callable
from typing import Any

import common
import jax
import torch
from jax.experimental import pallas as pl
from torch.nn import functional as F
from tqdm import trange


def by_tiles(kernel: Callable[..., None], *arrays: jax.Array, outputs: int) -> list[jax.Array]:
    """Runs a kernel on each 8 by 128 tile, which is the shape of a TPU's vector registers."""
    rows, columns = arrays[0].shape
    tile = pl.BlockSpec((8, 128), lambda row, column: (row, column))
    call = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct((rows, columns), arrays[0].dtype)] * outputs,
        grid=(pl.cdiv(rows, 8), pl.cdiv(columns, 128)),
        in_specs=[tile] * len(arrays),
        out_specs=[tile] * outputs,
    )
    return list(call(*arrays))


@torch.tpu.pallas.jax_op("example::swiglu")
def swiglu(gate: jax.Array, x: jax.Array) -> jax.Array:
    def kernel(gate: Any, x: Any, y: Any) -> None:
        y[...] = gate[...] * jax.nn.sigmoid(gate[...]) * x[...]

    return by_tiles(kernel, gate, x, outputs=1)[0]


@torch.tpu.pallas.jax_op("example::swiglu_gradient")
def swiglu_gradient(dy: jax.Array, gate: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    def kernel(dy: Any, gate: Any, x: Any, dgate: Any, dx: Any) -> None:
        opening = jax.nn.sigmoid(gate[...])
        dgate[...] = dy[...] * x[...] * opening * (1 + gate[...] * (1 - opening))
        dx[...] = dy[...] * gate[...] * opening

    dgate, dx = by_tiles(kernel, dy, gate, x, outputs=2)
    return dgate, dx


swiglu.register_autograd(
    lambda ctx, dy: swiglu_gradient(dy, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--steps", type=common.positive, default=100)
    options = parser.parse_args()

    torch.manual_seed(0)
    layer = torch.nn.Linear(32, 256).to(options.device)
    x, target = torch.randn(16, 32).to(options.device), torch.randn(16, 128).to(options.device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=20)

    def error() -> torch.Tensor:
        gate, value = layer(x).chunk(2, dim=1)
        # Other devices use PyTorch's own ops, and so show what the result should be.
        y = swiglu(gate, value) if x.device.type == "tpu" else F.silu(gate) * value
        return F.mse_loss(y, target)

    step = torch.compile(error) if options.compile else error
    losses = []
    for _ in trange(options.steps):
        losses.append(step())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss from {losses[0].item():.4f} to {losses[-1].item():.4f}")


if __name__ == "__main__":
    main()
