"""The results of a step, which are read while the device runs the next."""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)


class Choice(NamedTuple):
    """The rows of one request: one for each draft, and one more."""

    name: str
    first_row: int
    drafts: list[int]
    # The request's own list, and where the first new token stands in it.
    tokens: list[int]
    position: int


class Scores(NamedTuple):
    """The first rows and columns of what Sampler.rank gave."""

    ranked: list[torch.Tensor]
    rows: int
    width: int

    def read(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        names, scores, ranks = (x.cpu()[: self.rows] for x in self.ranked)
        return names[:, : self.width], scores[:, : self.width], ranks


class Output(AsyncModelRunnerOutput):
    def __init__(self, names: list[str]) -> None:
        self._names, self._lock = names, threading.Lock()
        self.choices: list[Choice] = []
        self.tokens: torch.Tensor | None = None
        self.scores: Scores | None = None
        self.prompt_scores: dict[str, list[Scores]] = {}

    def get_output(self) -> Any:
        """Waits for the step, and puts its tokens into the requests. Any thread may call it."""
        with self._lock:
            return self._output

    @functools.cached_property
    def _output(self) -> Any:
        index = {name: i for i, name in enumerate(self._names)}
        output = ModelRunnerOutput(self._names, index, [[] for _ in index])
        chosen = [] if self.tokens is None else self.tokens.tolist()
        first_rows = [0] * len(index)
        for name, first_row, drafts, tokens, position in self.choices:
            # A token was drawn from the right distribution if the drafts before it were drawn too.
            count = 0
            while count < len(drafts) and chosen[first_row + count] == drafts[count]:
                count += 1
            accepted = chosen[first_row : first_row + count + 1]
            output.sampled_token_ids[index[name]] = tokens[position : position + 1] = accepted
            first_rows[index[name]] = first_row
        if self.scores is not None:
            arrays = (np.ascontiguousarray(x) for x in self.scores.read())
            output.logprobs = LogprobsLists(*arrays, first_rows)
        for name, parts in self.prompt_scores.items():
            columns = zip(*(part.read() for part in parts), strict=True)
            output.prompt_logprobs_dict[name] = LogprobsTensors(*map(torch.cat, columns))
        return output
