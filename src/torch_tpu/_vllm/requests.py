"""What the worker knows of each request, as the scheduler's plans tell it."""

import dataclasses
import random
from typing import Any

# Among a request's tokens, a negative number stands for one that the host has not read yet. It is
# the complement of its row in the device's latest tokens.


@dataclasses.dataclass(eq=False)
class Request:
    name: str
    params: Any
    seed: int
    tokens: list[int]
    prompt_length: int
    # For each group of layers.
    pages: list[list[int]]
    # How many of its tokens are in the cache.
    computed: int
    # The parts of its prompt's log-probabilities so far, or None if they are not wanted any more.
    prompt_scores: list[Any] | None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def has_history(self) -> bool:
        """Whether the sampler keeps a row of counts and biases for it."""
        params = self.params
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        return penalties != (1, 0, 0) or bool(params.logit_bias)

    @property
    def bars_tokens(self) -> bool:
        params = self.params
        is_too_short = self.generated < params.min_tokens
        return bool(params.allowed_token_ids or params.bad_words_token_ids or is_too_short)

    def barred_tokens(self) -> list[int]:
        """Those that would complete a bad word, or end the answer too soon."""
        params, answer = self.params, self.tokens[self.prompt_length :]
        barred = list(params.all_stop_token_ids) if self.generated < params.min_tokens else []
        for *start, last in params.bad_words_token_ids or ():
            if answer[max(len(answer) - len(start), 0) :] == start:
                barred.append(last)
        return barred

    def draw(self, position: int) -> float:
        """Depends on nothing else, so batching, preemption and speculation change no token."""
        return random.Random((self.seed % 2**64) << 32 | position).random()


class Requests(dict[str, Request]):
    def __init__(self, seed: int) -> None:
        # Every rank draws the same.
        self._seeds = random.Random(seed)

    def follow(self, plan: Any) -> None:
        for name in plan.finished_req_ids:
            self.pop(name, None)
        for new in plan.scheduled_new_reqs:
            params, known = new.sampling_params, self.get(new.req_id)
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
            wants_scores = params.prompt_logprobs is not None
            self[new.req_id] = Request(
                new.req_id,
                params,
                known.seed if known else seed,
                list(new.prefill_token_ids or new.prompt_token_ids),
                len(new.prompt_token_ids),
                [list(pages) for pages in new.block_ids],
                new.num_computed_tokens,
                [] if wants_scores else None,
            )
        cached = plan.scheduled_cached_reqs
        for name, pages, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            request = self[name]
            request.computed = computed
            if name in cached.all_token_ids:
                request.tokens = list(cached.all_token_ids[name])
            if name in cached.resumed_req_ids:
                request.pages = [[] for _ in request.pages]
                if request.prompt_scores:
                    request.prompt_scores = []
            for held, added in zip(request.pages, pages or (), strict=False):
                held.extend(added)
