"""A run's outcomes as Markdown."""

import collections
from collections.abc import Mapping

from torch_tpu._cli.compat.channel import Outcome

_COLUMNS = ("passed", "fell back", "failed", "no reference", "skipped")


def table(outcomes: Mapping[str, Outcome]) -> str:
    groups: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for case, outcome in outcomes.items():
        groups[case.partition("::")[0].rpartition("/")[0] or "."][outcome.status] += 1
    if len(groups) > 1:
        groups["All"] = sum(groups.values(), collections.Counter())
    rows = [
        ["", "Compared", "Passed", "Passed with a fallback", "Failed", "Not on the CPU", "Skipped"],
        ["---"] * 7,
    ]
    for name, counts in groups.items():
        cells = [counts[column] for column in _COLUMNS]
        rows.append([name, *map(str, [sum(cells[:3]), *cells])])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page(outcomes: Mapping[str, Outcome]) -> str:
    text = table(outcomes)
    for status, title in (
        ("failed", "Failed"),
        ("fell back", "Passed with a fallback"),
        ("no reference", "Could not be built or run on the CPU"),
    ):
        lines = [
            f"    {case}: {each.detail or (each.cause.op if each.cause else '')}\n"
            for case, each in outcomes.items()
            if each.status == status
        ]
        text += f"\n## {title}\n\n{''.join(lines)}" if lines else ""
    return text
