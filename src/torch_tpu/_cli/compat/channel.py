"""A worker's side of its line to the runner: one JSON object on each line, either way."""

import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any

from torch_tpu._cli.compat.culprit import Cause

DESCRIPTOR = "_TPU_COMPAT_CHANNEL"


@dataclasses.dataclass
class Outcome:
    # One of: passed, fell back, failed; and, for what was not compared, no reference and skipped.
    status: str
    detail: str = ""
    cause: Cause | None = None


class Channel:
    def __init__(self) -> None:
        descriptor = int(os.environ.pop(DESCRIPTOR))
        os.set_inheritable(descriptor, False)
        self._input = os.fdopen(descriptor)
        self._output = os.fdopen(os.dup(descriptor), "w", buffering=1)
        self.suspect: Callable[[Cause], None] | None = None

    def send(self, **message: Any) -> None:
        print(json.dumps(message, default=dataclasses.asdict), file=self._output)

    def offer(self, cases: list[str]) -> list[str]:
        """Gives those that this worker is to run."""
        self.send(cases=cases)
        order = json.loads(self._input.readline())
        if order["op_by_op"]:
            self.suspect = lambda cause: self.send(suspect=cause)
        return list(order["cases"])
