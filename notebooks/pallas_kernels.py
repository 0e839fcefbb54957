import marimo

__generated_with = "0.26.1"
app = marimo.App(app_title="Pallas")


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # A Pallas kernel

    `jax_op` turns a Pallas kernel into a PyTorch op. JAX only exports it, and it then runs inside
    the same program as its neighbours. Without a TPU it is interpreted.
    """)


@app.cell
def _():
    import pathlib
    import tempfile

    import jax
    import jax.numpy as jnp
    import marimo as mo
    import torch
    from jax.experimental import pallas as pl

    return jax, jnp, mo, pathlib, pl, tempfile, torch


@app.cell
def _(jax, jnp, pl, torch):
    @torch.tpu.pallas.jax_op("notebook::softmax")
    def softmax(x: jax.Array, rows: int) -> jax.Array:
        def kernel(block, result):
            powers = jnp.exp(block[...] - block[...].max(axis=1, keepdims=True))
            result[...] = powers / powers.sum(axis=1, keepdims=True)

        block = pl.BlockSpec((rows, x.shape[1]), lambda step: (step, 0))
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        grid = (len(x) // rows,)
        return pl.pallas_call(kernel, shape, grid=grid, in_specs=[block], out_specs=block)(x)

    return (softmax,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    Arguments that are not arrays are static, so each block size is a kernel of its own.
    """)


@app.cell
def _(mo):
    rows = mo.ui.slider(steps=[8, 16, 32, 64], show_value=True, label="Rows in a block")
    rows
    return (rows,)


@app.cell
def _(mo, rows, softmax, torch):
    x = torch.randn(64, 128).to("tpu")
    torch.tpu.synchronize()
    _start = torch.tpu.metrics()["executions"]
    error = (softmax(2 * x, rows.value) - (2 * x).softmax(1)).abs().max().item()
    _programs = torch.tpu.metrics()["executions"] - _start
    mo.md(f"It differs from PyTorch's by **{error:.1e}**. Both took **{_programs}** program.")
    return (x,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## What a TPU would get

    There the kernel is one call of Mosaic code. With `TORCH_TPU_VERIFY=v6e-1`, the TPU compiler
    checks it on any host.
    """)


@app.cell
def _(mo, pathlib, rows, softmax, tempfile, torch, x):
    with tempfile.TemporaryDirectory() as _folder:
        _file = pathlib.Path(_folder, "softmax.mlir")
        torch.tpu.export_stablehlo(lambda x: softmax(2 * x, rows.value), [x], _file)
        program = _file.read_text()
    mo.plain_text("\n".join(line[:88] for line in program.splitlines()))


if __name__ == "__main__":
    app.run()
