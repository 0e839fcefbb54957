"""One ticket for each cause: a Markdown page and a script, with an index that outlasts runs."""

import dataclasses
import hashlib
import json
import pathlib
import re
import subprocess
import sys
from collections.abc import Mapping

import torch

from torch_tpu._cli.compat.channel import Outcome
from torch_tpu._cli.compat.culprit import Cause

_MOST_CASES_SHOWN = 20


@dataclasses.dataclass
class Ticket:
    title: str
    detail: str
    cases: list[str]
    has_script: bool
    fixed: bool = False
    # Where it was filed.
    url: str = ""


def _name(cause: Cause) -> str:
    """The same for a fault whatever the sizes, values and model with which it showed."""
    essence = re.sub(r"\[[^\]]*\]|(?<![a-z\d])\d[\d.e+-]*|\binf\b", "", cause.detail)
    if cause.kind not in ("raises", "differs") and cause.op:
        essence = ""
    digest = hashlib.sha256(f"{cause.op} {cause.kind} {essence}".encode()).hexdigest()
    return re.sub(r"\W+", "-", f"{cause.op or 'program'} {cause.kind} {digest[:6]}")


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"


class Tickets:
    def __init__(self, folder: pathlib.Path) -> None:
        self.folder, self._index = folder, folder / "index.json"
        try:
            text = self._index.read_text("utf-8-sig") if self._index.exists() else "{}"
            self.all = {name: Ticket(**fields) for name, fields in json.loads(text).items()}
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{self._index} is damaged ({error}); mend or remove it") from None

    def add(self, outcomes: Mapping[str, Outcome]) -> None:
        """A ticket with no script is fixed once none of its cases has that cause any more."""
        self.folder.mkdir(parents=True, exist_ok=True)
        causes = {case: each.cause for case, each in outcomes.items() if each.cause}
        for case, cause in causes.items():
            title = f"{cause.op or 'A whole program'} {cause.kind} on tpu"
            new = Ticket(title, cause.detail, [], bool(cause.script))
            ticket = self.all.setdefault(_name(cause), new)
            ticket.cases = sorted({*ticket.cases, case})
            script = self.folder / f"{_name(cause)}.py"
            if cause.script and (ticket.fixed or not script.exists()):
                script.write_text(cause.script)
        for name, ticket in self.all.items():
            if not ticket.has_script and set(ticket.cases) <= outcomes.keys():
                ticket.fixed = name not in map(_name, causes.values())
        self._save()

    def check(self, timeout: float) -> None:
        """Runs each script. One that passes is marked fixed, and one that fails again is open."""
        for name, ticket in self.all.items():
            if ticket.has_script:
                command = [sys.executable, str(self.folder / f"{name}.py")]
                try:
                    run = subprocess.run(command, capture_output=True, timeout=timeout, check=False)
                    ticket.fixed = run.returncode == 0
                except subprocess.TimeoutExpired:
                    ticket.fixed = False
        self._save()

    def file(self, repository: str) -> None:
        """Opens a GitHub issue for each open ticket that has none."""
        for name, ticket in self.all.items():
            if ticket.fixed or ticket.url:
                continue
            options = [f"--repo={repository}", f"--title={ticket.title}"]
            command = ["gh", "issue", "create", *options, f"--body-file={self.folder / name}.md"]
            try:
                run = subprocess.run(command, capture_output=True, text=True, check=False)
            except FileNotFoundError:
                raise RuntimeError("filing tickets needs gh, GitHub's command line") from None
            if run.returncode != 0:
                raise RuntimeError(f"gh could not file {name}: {run.stderr.strip()}")
            ticket.url = run.stdout.strip() or repository
            self._save()

    def _page(self, name: str, ticket: Ticket) -> str:
        script = self.folder / f"{name}.py"
        source = script.read_text(errors="replace") if script.exists() else ""
        if not ticket.has_script:
            how = "Each op matches the CPU when run alone. To see the failure, run a case above."
        elif 0 < len(source) < 10_000:
            how = _fenced(source, "python")
        else:
            how = f"Run `{script.name}`, which holds the exact inputs."
        state = "Fixed" if ticket.fixed else "Open"
        parts = [
            f"# {ticket.title}",
            f"{state}. Seen with torch {torch.__version__}. {ticket.url}".strip(),
            _fenced(ticket.detail),
            f"## Cases ({len(ticket.cases)})",
            _fenced("\n".join(ticket.cases[:_MOST_CASES_SHOWN])),
            "## To reproduce",
            how,
        ]
        return "\n\n".join(parts) + "\n"

    def _save(self) -> None:
        if not self.all:
            return
        for name, ticket in self.all.items():
            (self.folder / f"{name}.md").write_text(self._page(name, ticket))
        draft = self._index.with_suffix(".new")
        draft.write_text(json.dumps(self.all, default=dataclasses.asdict, indent=1))
        draft.replace(self._index)
