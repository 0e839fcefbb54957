import marimo

__generated_with = "0.26.1"
app = marimo.App(app_title="First steps")


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # First steps

    `import torch` is enough for the device `"tpu"` to exist. On a host with no TPU it runs on XLA's
    CPU plugin, so this notebook works on a laptop too.
    """)


@app.cell
def _():
    import marimo as mo
    import matplotlib.pyplot as plt
    import torch

    return mo, plt, torch


@app.cell
def _(mo, torch):
    x = torch.arange(6.0, device="tpu").view(2, 3)
    mo.plain_text(f"platform: {torch.tpu.platform()}\n{x @ x.T}")
    return (x,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Ops wait until you look

    An op is recorded and returns at once. Reading a value runs all that is pending, as one program.
    """)


@app.cell
def _(mo, torch, x):
    def executions():
        return torch.tpu.metrics()["executions"]

    torch.tpu.synchronize()
    _start = executions()
    _total = (x.sin() ** 2 + x.cos() ** 2).sum()
    _before_reading = executions() - _start
    _value = _total.item()
    mo.md(
        f"The sum is {_value:.1f}. Programs run before `.item()`: **{_before_reading}**. "
        f"After it: **{executions() - _start}**."
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Training is as usual

    Move the slider. The learning rate is an input of the programs, so changing it compiles nothing.
    """)


@app.cell
def _(mo):
    rate = mo.ui.slider(0.002, 0.05, 0.002, 0.02, debounce=True, label="Learning rate")
    rate
    return (rate,)


@app.cell
def _(plt, rate, torch):
    _start = torch.tpu.metrics()["compilations"]
    torch.manual_seed(0)
    inputs = torch.linspace(-3, 3, 128, device="tpu")[:, None]
    targets = (2 * inputs).sin() + 0.1 * torch.randn_like(inputs)
    model = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.to("tpu").parameters(), rate.value)
    for _ in range(300):
        optimizer.zero_grad()
        loss = (model(inputs) - targets).square().mean()
        loss.backward()
        optimizer.step()

    _, _axes = plt.subplots(figsize=(7, 3))
    _axes.plot(inputs.cpu(), targets.cpu(), ".", label="data")
    _axes.plot(inputs.cpu(), model(inputs).detach().cpu(), label="model")
    _compiled = torch.tpu.metrics()["compilations"] - _start
    _axes.set_title(f"Loss {loss.item():.3f} after 300 steps and {_compiled} compiles")
    _axes.legend()


if __name__ == "__main__":
    app.run()
