import marimo

__generated_with = "0.26.1"
app = marimo.App(app_title="Planning")


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # Will it fit?

    The real TPU compiler needs no chip. `torch.tpu.plan` traces a step without allocating its
    weights, compiles it for a slice, and reports what each chip needs. Nothing is run.
    """)


@app.cell
def _():
    import importlib.util

    import marimo as mo
    import matplotlib.pyplot as plt
    import torch
    from torch.distributed.fsdp import fully_shard

    return fully_shard, importlib, mo, plt, torch


@app.cell
def _(mo):
    target = mo.ui.dropdown(["v5e-1", "v6e-1", "v5e-8", "v6e-8"], "v6e-8", label="Slice")
    width = mo.ui.slider(
        steps=[4096, 8192, 16384, 32768], value=8192, show_value=True, label="Width"
    )
    mo.hstack([target, width], justify="start")
    return target, width


@app.cell
def _(fully_shard, mo, torch, width):
    with torch.device("meta"):
        up, down = torch.nn.Linear(width.value, 32768), torch.nn.Linear(32768, width.value)
        model, x = torch.nn.Sequential(up, torch.nn.GELU(), down), torch.empty(4096, width.value)

    def prepare(model, x):
        fully_shard(model)
        return model, torch.optim.AdamW(model.parameters()), x

    def step(model, optimizer, x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    mo.md(f"A training step of {sum(each.numel() for each in model.parameters()):,} weights.")
    return model, prepare, step, x


@app.cell
def _(importlib, mo, model, prepare, step, target, torch, x):
    mo.stop(
        not importlib.util.find_spec("libtpu"),
        mo.md("Planning needs the TPU compiler: `pip install '.[tpu]'`").callout("warn"),
    )
    plan = torch.tpu.plan(step, model, x, target=target.value, prepare=prepare)
    mo.plain_text(str(plan))
    return (plan,)


@app.cell
def _(plan, plt):
    _, _axes = plt.subplots(figsize=(7, 2.5))
    for _part in ("weights", "optimizer_state", "cache", "between_programs", "temporaries"):
        _axes.barh(_part.replace("_", " "), getattr(plan.memory, _part) / 2**30)
    _axes.set(xlabel=f"GiB of the {plan.chip_memory / 2**30:.0f} on each chip")
    _axes


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    For a language model, the command line does all this from its name:

    ```sh
    torch-tpu plan Qwen/Qwen3-30B-A3B --target v6e-8 --batch 64
    ```
    """)


if __name__ == "__main__":
    app.run()
