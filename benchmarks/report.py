"""Turns the measurements of `peers.py` into tables and a chart."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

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
    contests = [(OURS, PEERS), (("tpu",), ("eager",))]
    rows = []
    for name, each in run["workloads"].items():
        row = [name]
        for contest in contests:
            rounds = speedups(each["systems"], *contest)
            row.append(f"{statistics.median(rounds):.2f} ({min(rounds):.2f} to {max(rounds):.2f})")
        seconds = min(time_of(each["systems"][s]) for s in OURS if s in each["systems"]) / 1e3
        for what in ("flops", "bytes"):
            row.append(f"{each[what] / seconds / run[f'{what}_per_second']:.0%}")
        rows.append(row)
    if models := models_of(run).values():
        means = [
            statistics.geometric_mean(statistics.median(speedups(m["systems"], *c)) for m in models)
            for c in contests
        ]
        rows.append(["Geometric mean of the models", *(f"{mean:.2f}" for mean in means), "", ""])
    header = [
        "Speed-up",
        "Our best over the best peer",
        "tpu over eager",
        "FLOP limit",
        "Bandwidth",
    ]
    return table(header, rows)


def tables(run: Run) -> str:
    return "\n\n".join(
        [
            f"The machine's limits are {run['flops_per_second'] / 1e9:.0f} GFLOP/s in float32, and "
            f"{run['bytes_per_second'] / 1e9:.0f} GB/s.",
            ratios(run),
            by_system(run, "Step, ms", lambda result: f"{three_digits(time_of(result)):g}"),
            by_system(run, "First call, s", lambda result: f"{result['first_s']:.1f}"),
            by_system(run, "Peak memory, MB", lambda result: str(result["mb"])),
            by_system(run, "Difference from eager", lambda result: f"{result['difference']:.1g}"),
        ]
    )


def chart(run: Run) -> str:
    """Bars of each system's speed, as a multiple of eager PyTorch's."""
    colours = ["#b8bec6", "#6b7480", "#d9b48a", "#b07a3c", "#5aa2f0", "#1657b8"]
    bar, gap, left, top, width = 9, 14, 150, 46, 520
    speeds = {
        name: {
            s: statistics.median(speedups(each["systems"], [s], ["eager"]))
            for s in PEERS + OURS
            if s in each["systems"]
        }
        for name, each in models_of(run).items()
    }
    unit = width / max((speed for each in speeds.values() for speed in each.values()), default=1)
    colour = dict(zip(PEERS + OURS, colours, strict=True))
    parts = [f'<text x="{left}" y="14">Speed on the CPU platform, where eager PyTorch is 1</text>']
    for i, system in enumerate(colour):
        x = left + 88 * i
        parts.append(f'<rect x="{x}" y="23" width="10" height="10" fill="{colour[system]}"/>')
        parts.append(f'<text x="{x + 14}" y="32">{system}</text>')
    y = top
    for name, each in speeds.items():
        middle = y + bar * len(each) / 2 + 4
        parts.append(f'<text x="{left - 8}" y="{middle}" text-anchor="end">{name}</text>')
        for system, speed in each.items():
            length = round(speed * unit)
            size = f'width="{length}" height="{bar - 1}"'
            parts.append(f'<rect x="{left}" y="{y}" {size} fill="{colour[system]}"/>')
            place = f'x="{left + length + 4}" y="{y + bar - 2}"'
            parts.append(f'<text {place} font-size="9">{speed:.1f}</text>')
            y += bar
        y += gap
    frame = f'viewBox="0 0 {left + width + 40} {y}" font-family="sans-serif" font-size="12"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', background, *parts, "</svg>\n"]
    )
