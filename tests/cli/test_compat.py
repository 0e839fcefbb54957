"""`torch-tpu compat`, with faults planted in the device's kernels."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.usefixtures("quick_children")

# Every Python process with this on its path has faulty kernels, the tickets' scripts included.
FAULTS = """
import os, time, torch

def raises(x):
    raise RuntimeError(f"no kernel for {x.numel()} elements")

faults = torch.library.Library("aten", "IMPL")
faults.impl("silu", lambda x: x * torch.sigmoid(1.5 * x), "PrivateUse1")
faults.impl("erfinv", raises, "PrivateUse1")
faults.impl("lgamma", lambda x: os.abort(), "PrivateUse1")
faults.impl("digamma", lambda x: time.sleep(1000), "PrivateUse1")
# Random inputs would not show this one.
faults.impl("sinh", lambda x: (x.exp() - (-x).exp()) / 2 + (x == 0.375), "PrivateUse1")
"""

SUITE = """
import os, pathlib, unittest, pytest, torch

def ones(*sizes):
    with pathlib.Path("runs").open("a") as runs:
        runs.write("x")
    return torch.ones(sizes, device=os.environ["TRANSFORMERS_TEST_DEVICE"])

def test_passes():
    assert ones(2).sum() == 2

@pytest.mark.parametrize("size", [3, 500], ids=["$(touch x) ```", "large"])
def test_raises(size):
    ones(size).erfinv()

def test_crashes():
    (ones(3) + 1).lgamma()

class TestInAClass(unittest.TestCase):
    def test_differs(self):
        self.assertLess((ones(20, 10) * 0.375).t().sinh().max().item(), 1)

def test_falls_back():
    torch.linalg.eig(ones(2, 2))

def test_is_wrong_itself():
    assert ones(2).sum().item() == 3

@pytest.mark.skip
def test_skipped():
    pass
"""


class Project:
    def __init__(self, folder):
        self.folder, self.out = folder, folder / "my results"
        (folder / "site").mkdir()
        self.plant(FAULTS)

    def plant(self, faults):
        (self.folder / "site" / "sitecustomize.py").write_text(faults)

    def compat(self, action, *arguments):
        settings = {
            "PYTHONPATH": str(self.folder / "site"),
            "PATH": f"{self.folder}{os.pathsep}{os.environ['PATH']}",
            "TORCH_TPU_FALLBACK": "warn",
            "TORCH_TPU_VERIFY": "off",
        }
        return subprocess.run(
            [sys.executable, "-m", "torch_tpu", "compat", action, "--out", self.out, *arguments],
            env=os.environ | settings,
            cwd=self.folder,
            capture_output=True,
            text=True,
            check=False,
        )

    def tickets(self):
        index = json.loads((self.out / "tickets" / "index.json").read_text())
        return {ticket["title"]: ticket | {"name": name} for name, ticket in index.items()}

    def read(self, ticket, suffix):
        return (self.out / "tickets" / f"{ticket['name']}{suffix}").read_text()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.slow
def test_a_planted_fault_becomes_one_ticket_which_is_filed_once_and_then_fixed(project):
    gh = project.folder / "gh"
    gh.write_text('#!/bin/sh\nprintf "%s\\n" "$@" >> calls\necho https://example.test/1\n')
    gh.chmod(0o755)
    run = project.compat("models", "LLaMA", "qwen2", "distilbert", "rag", "--file", "us/ours")
    assert run.returncode == 1, run.stderr
    assert "| transformers | 3 | 1 | 0 | 2 |" in run.stdout
    (ticket,) = project.tickets().values()
    assert ticket["title"] == "aten.silu.default differs on tpu" and not ticket["fixed"]
    assert ticket["cases"] == ["transformers/llama", "transformers/qwen2"]
    script = project.read(ticket, ".py")
    assert len(script) < 500 and script.strip() in project.read(ticket, ".md")

    assert project.compat("tickets", "--file", "us/ours").returncode == 1
    calls = (project.folder / "calls").read_text().splitlines()
    assert calls[:4] == ["issue", "create", "--repo=us/ours", f"--title={ticket['title']}"]
    assert len(calls) == 5

    project.plant("")
    run = project.compat("models", "llama", "distilbert", "--again", "failed")
    assert (run.returncode, run.stderr.count("passed")) == (0, 1), run.stderr
    (ticket,) = project.tickets().values()
    assert ticket["fixed"] and "Fixed" in project.read(ticket, ".md")


@pytest.mark.slow
def test_a_suite_loses_one_test_to_a_crash_and_goes_on_where_it_stopped(project):
    (project.folder / "test_suite.py").write_text(SUITE)
    (project.folder / "test_broken.py").write_text("import missing_module")
    run = project.compat("pytest", "--", "-p", "no:cacheprovider")
    assert run.returncode == 1, run.stderr
    assert "| . | 7 | 1 | 1 | 5 | 1 | 1 |" in run.stdout
    tickets = project.tickets()
    assert {title: (len(each["cases"]), each["fixed"]) for title, each in tickets.items()} == {
        "aten.erfinv.default raises on tpu": (2, False),
        "aten.lgamma.default crashes on tpu": (1, False),
        "aten.sinh.default differs on tpu": (1, False),
        "aten.linalg_eig.default falls back on tpu": (1, False),
        "A whole program raises on tpu": (1, False),
    }
    assert "b64decode" in project.read(tickets["aten.sinh.default differs on tpu"], ".py")
    assert "````\n" in project.read(tickets["aten.erfinv.default raises on tpu"], ".md")
    assert not (project.folder / "x").exists()

    # As if the run had been killed while it wrote the outcome of the test that passes.
    journal, runs = project.out / "pytest.jsonl", project.folder / "runs"
    lines = journal.read_text().splitlines(keepends=True)
    lines.sort(key=lambda line: "test_passes" in line)
    journal.write_text("".join(lines)[:-20])
    runs.unlink()
    for file in (project.out / "tickets").iterdir():
        file.unlink()
    assert "| . | 1 | 1 |" in project.compat("pytest", "--", "-k", "passes", "test_suite.py").stdout
    assert runs.read_text() == "x"


@pytest.mark.slow
def test_a_hang_costs_one_test(project):
    suite = """
    import torch
    def test_hangs(): torch.ones(2, device="tpu").digamma()
    def test_passes(): pass
    """
    (project.folder / "test_suite.py").write_text(textwrap.dedent(suite))
    assert "| . | 2 | 1 | 0 | 1 |" in project.compat("pytest", "--timeout", "10").stdout
    assert list(project.tickets()) == ["aten.digamma.default hangs on tpu"]


@pytest.mark.slow
def test_a_terminated_run_leaves_no_worker(project):
    suite = """
    import os, pathlib, signal, time
    def test():
        pathlib.Path("worker").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(100)
    """
    (project.folder / "test_suite.py").write_text(textwrap.dedent(suite))
    assert "goes on from here" in project.compat("pytest").stderr
    with pytest.raises(ProcessLookupError):
        os.kill(int((project.folder / "worker").read_text()), 0)


def test_asking_for_nothing_is_an_error(project):
    run = project.compat("pytest", "--", "--no-such-option")
    assert run.returncode == 2 and "--no-such-option" in run.stderr


def test_a_suite_that_cannot_be_collected_is_an_error(project):
    (project.folder / "test_suite.py").write_text("def test(): pass", encoding="utf-16")
    run = project.compat("pytest")
    assert run.returncode == 2 and "nothing could be compared" in run.stderr
