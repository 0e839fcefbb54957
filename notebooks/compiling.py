import marimo

__generated_with = "0.26.1"
app = marimo.App(app_title="Compiling")


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # Eager mode, compiling and the cache

    Every op goes through XLA. What differs between the ways of running is how many programs there
    are, and how much work the host does for each call.
    """)


@app.cell
def _():
    import time

    import marimo as mo
    import matplotlib.pyplot as plt
    import torch

    return mo, plt, time, torch


@app.cell
def _(time, torch):
    layers = [[torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.GELU()] for _ in range(8)]
    model = torch.nn.Sequential(*(each for layer in layers for each in layer)).to("tpu")

    @torch.no_grad()
    def milliseconds(function, rows=8):
        x = torch.randn(rows, 64)
        start = time.perf_counter()
        function(x.to("tpu")).cpu()  # Without the read, only the recording would be timed.
        return 1000 * (time.perf_counter() - start)

    return milliseconds, model


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Three ways to run a model

    The first call compiles, or loads from the disk cache if this notebook has run before.
    """)


@app.cell
def _(milliseconds, model, plt, torch):
    def op_by_op(x):
        with torch.tpu.eager_mode(torch.tpu.EagerMode.DEFER_NEVER):
            return model(x)

    ways = {
        "a program for each op": op_by_op,
        "eager": model,
        "torch.compile": torch.compile(model),
    }
    times = {name: [milliseconds(way) for _ in range(30)] for name, way in ways.items()}

    _, _axes = plt.subplots(figsize=(7, 3))
    for _name, _times in times.items():
        _axes.semilogy(_times, label=_name)
    _axes.set(xlabel="call", ylabel="ms", title=f"Platform: {torch.tpu.platform()}")
    _axes.legend()
    return (times,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Sizes that change

    XLA compiles for fixed shapes. Once a size has been seen to change it is padded to a bucket, so
    most new sizes find a program.
    """)


@app.cell
def _(milliseconds, model, plt, torch):
    def programs():
        metrics = torch.tpu.metrics()
        return metrics["compilations"] + metrics["cache_hits_disk"]

    sizes, _start = range(10, 400, 3), programs()
    new_programs, _times = [], []
    for _rows in sizes:
        _times.append(milliseconds(model, _rows))
        new_programs.append(programs() - _start)

    _, _axes = plt.subplots(figsize=(7, 3))
    _axes.semilogy(sizes, _times, ".")
    _axes.set(xlabel="rows", ylabel="ms", title=f"{len(sizes)} sizes, {new_programs[-1]} programs")
    _axes
    return (sizes,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The cache

    Programs are kept on disk too. Restart this notebook, and `compilations` stays at 0 while
    `cache_hits_disk` grows. `torch-tpu cache clear` empties the cache.
    """)


@app.cell
def _(mo, sizes, times, torch):
    mo.vstack(
        [mo.md(f"After those {len(times)} ways and {len(sizes)} sizes:"), torch.tpu.metrics()]
    )


if __name__ == "__main__":
    app.run()
