"""Stands in for a model in the loop of `generate`, and replays its step where it can.

It takes three steps to learn one. The first two give the slopes of its numbers and the horizon of
its Python, and the third must be what those predict. A later call of `generate` needs one step, to
see that the model still does what a known one predicts. Those steps are real, and are not repeated.
"""

import collections
import contextlib
import dataclasses
import sys
import weakref
from typing import Any

import torch

from torch_tpu import _C
from torch_tpu._decoding import masks, obstacles
from torch_tpu._decoding.positions import Moving, PositionWatch, plain
from torch_tpu._decoding.state import CacheState, Snapshot, assign, flatten, values_at

# Steps in a row that may fail to repeat, and calls of `generate` in a row in which none does.
_MOST_TRIES, _MOST_FAILED_CALLS = 8, 2
_MOST_KNOWN = 8


class _Obstacle(Exception):
    pass


@dataclasses.dataclass
class _Observed:
    step: _C.Step
    # All but the tensors, of the arguments and of the cache and the result.
    arguments: Any
    rest: Any
    # By how much it changed each number of the cache, and the sizes that it asked for.
    changes: list[int]
    sizes: list[int]
    # The distances from it at which its Python takes the same path.
    horizon: range = range(0)

    def distance_to(self, other: "_Observed") -> int | None:
        is_alike = (self.arguments, self.rest) == (other.arguments, other.rest)
        distance = self.step.distance_to(other.step) if is_alike else None
        return distance if distance is not None and distance in self.horizon else None


@dataclasses.dataclass
class _Memory:
    known: collections.deque[_Observed] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_MOST_KNOWN)
    )
    failed_calls: int = 0


_memories: weakref.WeakKeyDictionary[torch.nn.Module, _Memory] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Run:
    """The replays of one known step, on one cache."""

    known: _Observed
    distance: int
    cache: object
    state: CacheState
    numbers: list[int]
    result_type: Any
    # The names of the result's tensors, and its other items.
    names: list[str]
    others: dict[str, Any]

    def replay(self, kwargs: dict[str, Any]) -> Any:
        """Gives None, and has done nothing, if this step is not the one that it expects."""
        self.distance += 1
        inputs = values_at(self.state.tensors)
        is_expected = (
            self.distance in self.known.horizon
            and flatten(kwargs, self.cache, inputs) == self.known.arguments
            and values_at(self.state.numbers) == self.numbers
        )
        outputs = self.known.step.replay(inputs, self.distance) if is_expected else None
        if outputs is None:
            return None
        count = len(self.state.tensors)
        assign(self.state.tensors, outputs[:count])
        self.numbers = [a + b for a, b in zip(self.numbers, self.known.changes, strict=True)]
        assign(self.state.numbers, self.numbers)
        return self.result_type(
            **self.others, **dict(zip(self.names, outputs[count:], strict=True))
        )


def explain(model: Any, reason: str) -> None:
    if _C.log_compiles():
        name = type(model).__name__
        print(f"torch_tpu: the step of {name} is not captured: {reason}", file=sys.stderr)


class Replayer:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._memory = _memories.setdefault(model, _Memory())
        self._parts: list[torch.nn.Module] = []
        self._full_masks: dict[str, bool] = {}
        self._has_given_up = False
        self._tries = 0
        self._run: _Run | None = None
        # The step before, if it was watched; and one that the next has yet to confirm.
        self._previous: _Observed | None = None
        self._candidate: _Observed | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **kwargs: Any) -> Any:
        if self._run and (result := self._run.replay(kwargs)) is not None:
            return result
        self._run = None
        if not self._has_given_up:
            try:
                self._prepare(kwargs)
                return self._observe(kwargs)
            except _Obstacle as obstacle:
                self._give_up(str(obstacle))
        return self._model(**kwargs)

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        explain(self._model, reason)

    def _prepare(self, kwargs: dict[str, Any]) -> None:
        self._tries += 1
        if self._tries > _MOST_TRIES:
            self._memory.failed_calls += 1
        if self._tries > _MOST_TRIES or self._memory.failed_calls >= _MOST_FAILED_CALLS:
            raise _Obstacle("its ops, or their numbers, do not repeat from one step to the next")
        if not hasattr(kwargs.get("cache"), "__dict__"):
            raise _Obstacle("it has no cache")
        if self._parts:
            return
        self._parts = list(self._model.modules())
        if reason := obstacles.of_process() or obstacles.of_model(self._model, self._parts):
            raise _Obstacle(reason)
        of_encoder = (
            "attention_mask" if self.config.is_encoder_decoder else "encoder_attention_mask"
        )
        for name, mask in kwargs.items():
            if (
                name.endswith("attention_mask")
                and isinstance(mask, torch.Tensor)
                and mask.dim() == 2
            ):
                # A zero stays in a mask. Only an encoder's is sure to get none.
                is_full = bool(mask.bool().all())
                if not is_full or name == of_encoder:
                    self._full_masks[name] = is_full

    def _observe(self, kwargs: dict[str, Any]) -> Any:
        """Runs a step under capture. If this raises an obstacle, nothing has changed."""
        cache = kwargs["cache"]
        before = CacheState(cache)
        inputs, numbers = values_at(before.tensors), values_at(before.numbers)
        arguments = flatten(kwargs, cache, inputs)
        attributes = [each for part in self._parts for each in (vars(part), part._buffers)]
        of_cache, of_model = Snapshot(before.containers), Snapshot(attributes)

        previous, self._previous = self._previous, None
        expects_a_match = self._candidate or (self._tries == 1 and self._memory.known)
        watch = None if expects_a_match else PositionWatch(previous.sizes if previous else [])
        if watch and previous and len(previous.changes) == len(numbers):
            pairs = zip(numbers, previous.changes, strict=True)
            assign(before.numbers, [Moving.of(*pair, watch.horizon) for pair in pairs])
        known_masks = [(kwargs[name], answer) for name, answer in self._full_masks.items()]
        other_code: list[str] = []
        _C.Step.begin()
        try:
            with (
                masks.knowing(known_masks),
                obstacles.finding_other_code(other_code),
                watch or contextlib.nullcontext(),
            ):
                result = self._model(**kwargs)
            after = CacheState(cache)
            later = [plain(number) for number in values_at(after.numbers)]
            assign(after.numbers, later)
            outputs = values_at(after.tensors)
            rest = (after.rest, type(result), flatten(result, cache, outputs))
        except BaseException as error:
            of_cache.restore()
            of_model.restore()
            _C.Step.abandon()
            if isinstance(error, Exception):
                raise _Obstacle(str(error).partition("\n")[0]) from None
            raise
        step = _C.Step.end(inputs, outputs, numbers + later)

        names = [key for key, x in result.items() if isinstance(x, torch.Tensor)]
        others = {key: x for key, x in result.items() if key not in names}
        if other_code:
            self._give_up(f"it calls code of {other_code[0]}")
        elif any(x is not cache for x in others.values()):
            self._give_up("it returns more than tensors and its cache")
        elif of_model.is_unchanged() and after.has_the_places_of(before):
            changes = [b - a for a, b in zip(numbers, later, strict=True)]
            now = _Observed(step, arguments, rest, changes, watch.sizes if watch else [])
            if match := self._match(now):
                self._run = _Run(*match, cache, after, later, type(result), names, others)
                self._tries = self._memory.failed_calls = 0
            elif watch:
                self._learn(now, previous, watch)
        else:
            self._candidate = None
        return result

    def _match(self, now: _Observed) -> tuple[_Observed, int] | None:
        candidate, self._candidate = self._candidate, None
        if candidate and candidate.distance_to(now) == 1:
            self._memory.known.appendleft(candidate)
        distances = ((known, known.distance_to(now)) for known in list(self._memory.known))
        return next(((known, each) for known, each in distances if each is not None), None)

    def _learn(self, now: _Observed, previous: _Observed | None, watch: PositionWatch) -> None:
        self._previous = now
        if not previous or (previous.arguments, previous.rest) != (now.arguments, now.rest):
            return
        if not watch.follows_earlier() or previous.changes != now.changes:
            return
        if reason := watch.horizon.obstacle or now.step.obstacle():
            self._give_up(reason)
        elif now.step.learn(previous.step) and watch.horizon.last > 1:
            now.horizon = range(watch.horizon.first, watch.horizon.last + 1)
            self._previous, self._candidate = None, now
