"""Shares cases among worker processes, so that a crash or a hang costs one case."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from torch_tpu._cli.compat.channel import DESCRIPTOR, Outcome
from torch_tpu._cli.compat.culprit import Cause

# Collecting a large suite takes longer than any of its tests may.
_SECONDS_TO_START = 1800
_SETTINGS = {"TRANSFORMERS_TEST_DEVICE": "tpu", "DIFFUSERS_TEST_DEVICE": "tpu"}


def to_outcome(record: dict[str, Any]) -> Outcome:
    return Outcome(record["status"], record["detail"], record["cause"] and Cause(**record["cause"]))


class Journal:
    """The outcomes so far. Each is a line of a file as soon as it is known."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self.outcomes: dict[str, Outcome] = {}
        text = path.read_text("utf-8-sig", "replace") if path.exists() else ""
        for line in text.split("\n"):
            # A run that was killed may have left half a line.
            with contextlib.suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                self.outcomes[record["case"]] = to_outcome(record)
        self._separator = "\n" if text and not text.endswith("\n") else ""

    def add(self, case: str, outcome: Outcome) -> None:
        with self._lock, self._path.open("a") as file:
            self.outcomes[case] = outcome
            record = json.dumps({"case": case, **dataclasses.asdict(outcome)})
            file.write(f"{self._separator}{record}\n")
            self._separator = ""


class _Lost(Exception):
    """A worker died or went silent. The arguments are the kind of cause, and how."""


class _Worker:
    def __init__(self, command: list[str], log: pathlib.Path) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs, log.open("a") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *command],
                env=_SETTINGS | dict(os.environ) | {DESCRIPTOR: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._lines = self._socket.makefile()

    def receive(self, seconds: float) -> Any:
        self._socket.settimeout(seconds)
        try:
            line = self._lines.readline()
        except TimeoutError:
            raise _Lost("hangs", f"No answer in {seconds:g} s") from None
        except ConnectionError:
            line = ""
        if not line.endswith("\n"):
            status = self._process.wait()
            raise _Lost("crashes", signal.strsignal(-status) if status < 0 else f"Exit {status}")
        return json.loads(line)

    def assign(self, cases: list[str], op_by_op: bool) -> None:
        self._socket.sendall(json.dumps({"cases": cases, "op_by_op": op_by_op}).encode() + b"\n")

    def stop(self, patience: float = 0) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _shares(cases: list[str], jobs: int) -> list[list[str]]:
    """The tests of a class mostly compile the same programs, so they go to one worker if there
    are enough classes to go round."""
    by_class = itertools.groupby(cases, lambda case: case.rpartition("::")[0] or case)
    runs = [list(run) for _, run in by_class]
    if max(map(len, runs), default=0) * 4 * jobs > len(cases):
        runs = [[case] for case in cases]
    return [[case for run in runs[job::jobs] for case in run] for job in range(jobs)]


@dataclasses.dataclass
class Runner:
    command: list[str]
    log: pathlib.Path
    timeout: float
    _workers: list[_Worker] = dataclasses.field(default_factory=list)
    _stopping: bool = False

    def _start(self) -> tuple[_Worker, list[str]]:
        if self._stopping:
            raise InterruptedError
        worker = _Worker(self.command, self.log)
        self._workers.append(worker)
        try:
            return worker, worker.receive(_SECONDS_TO_START)["cases"]
        except _Lost as lost:
            ending = self.log.read_text(errors="replace")[-2000:]
            raise RuntimeError(f"the cases cannot be listed ({lost.args[1]}):\n{ending}") from None

    def _explain(self, case: str, kind: str, how: str) -> Cause:
        """Runs the case again op by op, to see which is the last that starts."""
        worker, _ = self._start()
        suspect, deadline = None, time.monotonic() + self.timeout
        try:
            worker.assign([case], op_by_op=True)
            while "outcome" not in (message := worker.receive(self.timeout)):
                suspect = message.get("suspect")
                if suspect and suspect["kind"]:
                    return Cause(**suspect)
                if suspect and time.monotonic() > deadline:
                    return Cause(kind, "", how)
            return to_outcome(message["outcome"]).cause or Cause(kind, "", how)
        except _Lost:
            return Cause(**(suspect or {"op": ""}) | {"kind": kind, "detail": how})
        finally:
            worker.stop()

    def _work(
        self, cases: list[str], record: Callable[[str, Outcome], None], worker: _Worker | None
    ) -> None:
        while cases:
            worker, on_device = worker or self._start()[0], False
            try:
                worker.assign(cases, op_by_op=False)
                while cases:
                    message = worker.receive(self.timeout)
                    on_device = message.get("on_device", False)
                    if "outcome" in message:
                        record(cases.pop(0), to_outcome(message["outcome"]))
                worker.stop(patience=30)
            except _Lost as lost:
                worker.stop()
                if self._stopping:
                    return
                case, worker, (kind, how) = cases.pop(0), None, lost.args
                cause = self._explain(case, kind, how) if on_device else None
                if not self._stopping:
                    record(case, Outcome("failed" if on_device else "no reference", how, cause))

    def run(self, wanted: Callable[[str], bool], journal: Journal, jobs: int) -> list[str]:
        """Runs the cases that are wanted, and gives all that there are."""
        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            try:
                first, cases = self._start()
                left = list(filter(wanted, cases))
                numbers = iter(range(1, len(left) + 1))

                def record(case: str, outcome: Outcome) -> None:
                    journal.add(case, outcome)
                    sys.stderr.write(f"[{next(numbers)}/{len(left)}] {case}: {outcome.status}\n")

                shares = [
                    pool.submit(self._work, share, record, None if job else first)
                    for job, share in enumerate(_shares(left, jobs))
                ]
                for share in shares:
                    share.result()
            finally:
                self._stopping = True
                for worker in self._workers:
                    worker.stop()
        return cases
