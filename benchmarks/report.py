"""Turns the measurements of `peers.py` into tables and a chart."""

import io
import statistics
from collections.abc import Callable, Iterable
from typing import Any

from matplotlib.figure import Figure

PEERS = ("eager", "inductor", "xla", "torchax")
OURS = ("tpu", "tpu-compile")
Run = dict[str, Any]


def time_of(result: dict[str, Any]) -> float:
    return float(statistics.median(result["ms"]))


def three_digits(number: float) -> float:
    return float(f"{number:.3g}")


def speedups(systems: dict[str, Any], ours: Iterable[str], peers: Iterable[str]) -> list[float]:
    """For each round, the time of the fastest of `peers` over that of the fastest of `ours`."""

    def fastest(names: Iterable[str]) -> Any:
        return min((systems[name] for name in names if name in systems), key=time_of)["ms"]

    return [theirs / mine for theirs, mine in zip(fastest(peers), fastest(ours), strict=True)]


def models_of(run: Run) -> dict[str, Any]:
    return {name: each for name, each in run["workloads"].items() if name != "small-ops"}


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def by_system(run: Run, title: str, cell: Callable[[dict[str, Any]], str]) -> str:
    workloads = run["workloads"]
    names = [*PEERS, *(name for each in workloads.values() for name in each["systems"])]
    systems = [
        s for s in dict.fromkeys(names) if any(s in w["systems"] for w in workloads.values())
    ]
    rows = (
        [name, *(cell(each["systems"][s]) if s in each["systems"] else "" for s in systems)]
        for name, each in workloads.items()
    )
    return table([title, *systems], rows)


def ratios(run: Run) -> str:
    contests: dict[str, tuple[Iterable[str], Iterable[str]]] = {
        "Our best over the best peer": (OURS, PEERS),
        "tpu over eager": (["tpu"], ["eager"]),
    }
    if all("tpu-plain" in each["systems"] for each in run["workloads"].values()):
        contests["tpu-plain over the best peer"] = (["tpu-plain"], PEERS)
    rows = []
    for name, each in run["workloads"].items():
        row = [name]
        for contest in contests.values():
            rounds = speedups(each["systems"], *contest)
            row.append(f"{statistics.median(rounds):.2f} ({min(rounds):.2f} to {max(rounds):.2f})")
        seconds = min(time_of(each["systems"][s]) for s in OURS if s in each["systems"]) / 1e3
        for what in ("flops", "bytes"):
            row.append(f"{each[what] / seconds / run[f'{what}_per_second']:.0%}")
        rows.append(row)
    if models := models_of(run).values():
        means = [
            statistics.geometric_mean(statistics.median(speedups(m["systems"], *c)) for m in models)
            for c in contests.values()
        ]
        rows.append(["Geometric mean of the models", *(f"{mean:.2f}" for mean in means), "", ""])
    return table(["Speed-up", *contests, "FLOP limit", "Bandwidth"], rows)


def first_calls(run: Run) -> str:
    systems = [each["systems"] for each in models_of(run).values()]
    shares = [s["inductor"]["first_s"] / s["tpu"]["first_s"] for s in systems if "inductor" in s]
    if not shares:
        return ""
    return f"Inductor's first call takes {statistics.geometric_mean(shares):.1f} times tpu's."


def tables(run: Run) -> str:
    return "\n\n".join(
        [
            f"The machine's limits are {run['flops_per_second'] / 1e9:.0f} GFLOP/s in float32, and "
            f"{run['bytes_per_second'] / 1e9:.0f} GB/s.",
            ratios(run),
            by_system(run, "Step, ms", lambda result: f"{three_digits(time_of(result)):g}"),
            by_system(run, "First call, s", lambda result: f"{result['first_s']:.1f}"),
            first_calls(run),
            by_system(run, "Peak memory, MB", lambda result: str(result["mb"])),
            by_system(run, "Difference from eager", lambda result: f"{result['difference']:.1g}"),
        ]
    )


def chart(run: Run) -> str:
    """Bars of each system's speed, as a multiple of eager PyTorch's."""
    colours = ["#b8bec6", "#6b7480", "#d9b48a", "#b07a3c", "#5aa2f0", "#1657b8"]
    models, systems = models_of(run), PEERS + OURS
    figure = Figure(figsize=(7.5, 1 + 0.8 * len(models)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(systems) + 1.5)
    for i, (system, colour) in enumerate(zip(systems, colours, strict=True)):
        offset = (i - (len(systems) - 1) / 2) * height
        speeds = {
            row + offset: statistics.median(speedups(each["systems"], [system], ["eager"]))
            for row, each in enumerate(models.values())
            if system in each["systems"]
        }
        if speeds:
            bars = axes.barh(
                list(speeds), list(speeds.values()), height, color=colour, label=system
            )
            axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=7)
    axes.set_yticks(range(len(models)), list(models))
    axes.invert_yaxis()
    axes.set_title("Speed on the CPU platform, where eager PyTorch is 1")
    figure.legend(loc="outside lower center", ncols=len(systems), frameon=False)
    figure.savefig(drawing := io.StringIO(), format="svg", metadata={"Date": None})
    return drawing.getvalue()
