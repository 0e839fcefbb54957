"""From hidden states to tokens and log-probabilities, on the device."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tpu._serving import sampling
from torch_tpu._serving.stages import Stage, fitting, sizes_up_to
from torch_tpu._vllm.requests import Request

# The fields of vLLM's SamplingParams that go to the device as floats.
_SETTINGS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


class Row(NamedTuple):
    """One token to be chosen."""

    request: Request
    # Of its hidden state in the step, and of itself in the request.
    place: int
    position: int
    # What a grammar allows, as bits.
    allowed: np.ndarray | None = None


class Sampler:
    """Its stages work on the first rows of `_logits` and `tokens`, which the head fills."""

    def __init__(self, config: Any, model: Any, hidden: Tensor) -> None:
        requests = config.scheduler_config.max_num_seqs
        self.most_rows = min(requests * (1 + config.num_speculative_tokens), len(hidden))
        self._model, self._hidden, self._config = model, hidden, config.model_config
        self._vocabulary = vocabulary = config.model_config.get_vocab_size()
        self.tokens = torch.zeros(self.most_rows, dtype=torch.int32, device="tpu")
        self._logits = torch.zeros(self.most_rows, vocabulary, device="tpu")
        # A row for each request that has a history. The first serves all others, and stays zero.
        self._counts = torch.zeros(requests + 1, vocabulary, dtype=torch.int32, device="tpu")
        self._biases = torch.zeros(requests + 1, vocabulary, device="tpu")
        self._histories: dict[Request, int] = {}

        def stages(function: Callable[..., Any], sizes: list[int], **shapes: Any) -> Any:
            return {n: Stage(function, {k: (n, *v) for k, v in shapes.items()}) for n in sizes}

        fine = sizes_up_to(self.most_rows)
        coarse = [n for n in fine if n == self.most_rows or math.log(n, 8).is_integer()]
        words = math.ceil(vocabulary / 32)
        self._heads: dict[int, Stage] = stages(self._head, fine, rows=())
        self._choosers: dict[int, Stage] = stages(
            self._choose, coarse, settings=(len(_SETTINGS) + 1,), history=(), allowed=(words,)
        )
        self._rankers: dict[int, Stage] = stages(self._rank, coarse, given=())
        self._admitter = Stage(
            self._admit, {"row": (1,), "counts": (1, vocabulary), "biases": (1, vocabulary)}
        )

    @property
    def stages(self) -> list[Stage]:
        groups = self._heads, self._choosers, self._rankers
        return [*(stage for group in groups for stage in group.values()), self._admitter]

    def _head(self, rows: Tensor) -> None:
        logits = self._model.compute_logits(self._hidden[rows]).float()
        self._logits[: len(rows)] = logits
        self.tokens[: len(rows)] = logits.argmax(1)

    def _choose(self, settings: Tensor, history: Tensor, allowed: Tensor) -> None:
        temperature, top_k, top_p, min_p, *penalties, share = settings.view(torch.float32).T
        logits = self._logits[: len(history)] + self._biases[history]
        logits = sampling.penalised(logits, self._counts[history], *penalties)
        logits = sampling.allowed_by(logits, allowed)
        tokens = sampling.sample(logits, temperature, top_k, top_p, min_p, share)
        self.tokens[: len(history)] = tokens
        self._counts.index_put_((history, tokens), 2 * (history > 0).int(), accumulate=True)

    def _rank(self, given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self._logits[: len(given)]
        scores = logits if self._config.logprobs_mode == "raw_logits" else logits.log_softmax(1)
        tokens = torch.where(given < 0, self.tokens[: len(given)], given)
        return sampling.rank(scores, tokens, self.width(self._config.max_logprobs) - 1)

    def _admit(self, row: Tensor, counts: Tensor, biases: Tensor) -> None:
        self._counts[row] = counts
        self._biases[row] = biases.view(torch.float32)

    def width(self, count: int) -> int:
        """The columns of ranked tokens for a request that asks for the best `count`, or for -1."""
        return 1 + (self._vocabulary if count < 0 else min(count, self._vocabulary))

    def compute_logits(self, indices: Sequence[int]) -> None:
        """Also chooses each row's best token."""
        stage = self._heads[fitting(self._heads, len(indices))]
        stage.host["rows"][: len(indices)] = indices
        stage.run()

    def rank(self, given: Sequence[int]) -> list[Tensor]:
        """As sampling.rank, with further rows of padding. A -1 stands for the chosen token."""
        stage = self._rankers[fitting(self._rankers, len(given))]
        stage.host["given"][: len(given)] = given
        return [x.clone() for x in stage.run()]

    def _history_of(self, request: Request) -> int:
        if not request.has_history:
            return 0
        if request not in self._histories:
            row = min(set(range(1, len(self._counts))) - set(self._histories.values()))
            host, start = self._admitter.host, request.prompt_length
            host["row"][0] = self._histories[request] = row
            answer = np.array(request.tokens[start:], dtype=np.int64)
            host["counts"][0] = 2 * np.bincount(answer, minlength=self._vocabulary)
            host["counts"][0, request.tokens[:start]] |= 1
            biases, given = host["biases"][0].view(np.float32), request.params.logit_bias or {}
            biases[:] = 0
            biases[list(given)] = list(given.values())
            self._admitter.run()
        return self._histories[request]

    def _allowed_bits(self, request: Request, words: int) -> np.ndarray:
        is_allowed = np.full(32 * words, not request.params.allowed_token_ids)
        is_allowed[request.params.allowed_token_ids or []] = True
        is_allowed[[x for x in request.barred_tokens() if x < self._vocabulary]] = False
        return np.packbits(is_allowed, bitorder="little").view(np.int32)

    def choose(self, rows: Sequence[Row]) -> Tensor:
        """Gives the tokens, which are not there yet."""
        self.compute_logits([row.place for row in rows])
        # A request that sits out a step gets its history anew from the host, which then knows it.
        present = {row.request for row in rows}
        self._histories = {k: row for k, row in self._histories.items() if k in present}
        if any(map(_is_more_than_greedy, rows)):
            stage = self._choosers[fitting(self._choosers, len(rows))]
            settings, history, allowed = stage.host.values()
            settings[:], history[:], allowed[:] = 0, 0, -1
            for i, (request, _, position, grammar) in enumerate(rows):
                numbers = map(functools.partial(getattr, request.params), _SETTINGS)
                finite = [min(x, 2**127) for x in numbers]
                settings[i].view(np.float32)[:] = *finite, request.draw(position)
                history[i] = self._history_of(request)
                if grammar is not None:
                    allowed[i, : len(grammar)] = grammar[: allowed.shape[1]]
                if request.bars_tokens:
                    allowed[i] &= self._allowed_bits(request, allowed.shape[1])
            stage.run()
        return self.tokens.clone()


def _is_more_than_greedy(row: Row) -> bool:
    request = row.request
    is_constrained = row.allowed is not None or request.has_history or request.bars_tokens
    return is_constrained or request.params.temperature >= 1e-5
