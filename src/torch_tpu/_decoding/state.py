"""The Python objects that a decoding step reads and changes."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
# A dict or a list, and a key of it.
Place = tuple[Any, Any]


def _is_on_device(x: object) -> bool:
    return type(x) is torch.Tensor and x.device.type == "tpu"


def _describe(x: Any) -> Any:
    """What must stay the same of something that a replay cannot change."""
    if isinstance(x, tuple):
        return tuple(map(_describe, x))
    if isinstance(x, torch.Tensor):
        return id(x), 0 if x.is_inference() else x._version
    return (type(x), x) if isinstance(x, _CONSTANTS) else id(x)


def flatten(x: Any, cache: object, tensors: list[torch.Tensor]) -> Any:
    """Appends the tensors of some arguments to `tensors`, and describes the rest."""
    if _is_on_device(x):
        tensors.append(x)
        return torch.Tensor
    if isinstance(x, Mapping):
        return [(key, flatten(item, cache, tensors)) for key, item in x.items()]
    if isinstance(x, tuple | list):
        return [flatten(item, cache, tensors) for item in x]
    return "the cache" if x is cache else _describe(x)


class CacheState:
    """Where a cache keeps its tensors and its whole numbers, and what else it has."""

    def __init__(self, cache: object) -> None:
        self.tensors: list[Place] = []
        self.numbers: list[Place] = []
        self.rest: list[Any] = []
        self.containers: list[Any] = []
        self._seen: set[int] = set()
        self._walk(vars(cache))

    def _walk(self, container: Any) -> None:
        if id(container) in self._seen:
            return
        self._seen.add(id(container))
        self.containers.append(container)
        for key, x in container.items() if isinstance(container, dict) else enumerate(container):
            self.rest.append(_describe(key))
            if _is_on_device(x):
                self.tensors.append((container, key))
            elif isinstance(x, int) and not isinstance(x, bool):
                self.numbers.append((container, key))
            elif isinstance(x, dict | list):
                self._walk(x)
            elif any("Cache" in kind.__name__ for kind in type(x).__mro__):
                self._walk(vars(x))
            else:
                self.rest.append(_describe(x))
            self.rest.append((len(self.tensors), len(self.numbers)))

    def has_the_places_of(self, other: "CacheState") -> bool:
        return self.rest == other.rest and self._seen == other._seen


def values_at(places: list[Place]) -> list[Any]:
    return list(itertools.starmap(operator.getitem, places))


def assign(places: list[Place], values: list[Any]) -> None:
    for (container, key), value in zip(places, values, strict=True):
        container[key] = value


class Snapshot:
    """Shallow copies of some dicts and lists."""

    def __init__(self, containers: list[Any]) -> None:
        self._pairs = [(each, each.copy()) for each in containers]

    def is_unchanged(self) -> bool:
        """For dicts alone. A number or a word may be set again to what it was."""
        return all(
            len(now) == len(then)
            and (
                all(map(operator.is_, now.values(), then.values()))
                or list(map(_describe, now.values())) == list(map(_describe, then.values()))
            )
            for now, then in self._pairs
        )

    def restore(self) -> None:
        """Another thread may be running the same model, so no dict is ever emptied."""
        for now, then in self._pairs:
            if isinstance(now, list):
                now[:] = then
                continue
            now.update(then)
            for key in now.keys() - then.keys():
                del now[key]
