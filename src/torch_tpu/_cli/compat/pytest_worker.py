"""Runs a pytest suite, in a process that the runner starts."""

import sys
from typing import Any

import pytest
import torch
from _pytest.runner import runtestprotocol

from torch_tpu import _C
from torch_tpu._cli.compat import culprit
from torch_tpu._cli.compat.channel import Channel, Outcome


class _Plugin:
    def __init__(self) -> None:
        self.channel = Channel()
        self.uncollected: dict[str, str] = {}

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.uncollected[report.nodeid] = report.longreprtext.strip().splitlines()[-1]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool:
        items = {item.nodeid: item for item in session.items}
        cases = self.channel.offer([*self.uncollected, *items])
        for case, following in zip(cases, [*cases[1:], ""], strict=False):
            self.channel.send(started=case, on_device=case in items)
            if case in items:
                self.channel.send(outcome=self.run(items[case], items.get(following)))
            else:
                self.channel.send(outcome=Outcome("no reference", self.uncollected[case]))
        return True

    def run(self, item: Any, following: Any) -> Outcome:
        def test() -> list[Any]:
            return runtestprotocol(item, log=False, nextitem=following)

        if self.channel.suspect:
            return Outcome("failed", "", culprit.find(test, self.channel.suspect))
        fallbacks = _C.metrics()["cpu_fallbacks"]
        reports = test()
        crashes = [getattr(each.longrepr, "reprcrash", None) for each in reports if each.failed]
        problem = "; ".join(getattr(each, "message", "failed").split("\n")[0] for each in crashes)
        try:
            torch.accelerator.synchronize()
        except Exception as error:
            problem = problem or culprit.describe(error)
        if not problem and _C.metrics()["cpu_fallbacks"] == fallbacks:
            return Outcome("skipped" if any(each.skipped for each in reports) else "passed")
        # Running a unittest case uses up its instance, so the second run gets a new item.
        parent = item.parent if isinstance(item, pytest.Function) else None
        again = parent.collect() if parent else [item]
        item = next((each for each in again if each.nodeid == item.nodeid), item)
        cause = culprit.find(test)
        is_unrelated = cause is None or (cause.kind == "falls back" and "FALLBACK" not in problem)
        if problem and is_unrelated:
            cause = culprit.Cause("raises", "", problem)
        return Outcome("failed" if problem else "fell back", problem, cause)


if __name__ == "__main__":
    sys.exit(pytest.main(sys.argv[1:], plugins=[_Plugin()]))
