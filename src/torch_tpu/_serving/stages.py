"""Parts of a step that are captured once for each of a few sizes, and then only replayed."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from torch_tpu._api.graphs import TPUGraph, graph


def sizes_up_to(limit: int) -> list[int]:
    """Above 32, at most a third of a size is padding."""
    powers = [2**n for n in range(limit.bit_length())]
    return sorted({n for n in (*powers, *(3 * n for n in powers[4:]), limit) if n <= limit})


def fitting(sizes: Iterable[int], count: int) -> int:
    return min(size for size in sizes if size >= count)


class Stage:
    """A function of arrays of 32-bit numbers, which go to the device as one.

    `host` has the arrays for the caller to fill, each an int32 that keeps what it held last. The
    function gets them as keyword arguments on the device.
    """

    def __init__(self, function: Callable[..., Any], shapes: Mapping[str, Sequence[int]]) -> None:
        self._function, self._shapes = function, shapes
        self._counts = [math.prod(shape) for shape in shapes.values()]
        self._staged = torch.zeros(sum(self._counts), dtype=torch.int32, device="cpu")
        self._sent = self._staged.to("tpu")
        self._graph: TPUGraph | None = None
        self._outputs: Any = None
        self.host: dict[str, np.ndarray] = {
            name: array.numpy() for name, array in self._arrays(self._staged).items()
        }

    def _arrays(self, numbers: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = zip(self._shapes.items(), numbers.split(self._counts), strict=True)
        return {name: part.view(tuple(shape)) for (name, shape), part in parts}

    def capture(self) -> TPUGraph:
        with graph(captured := TPUGraph()):
            self._outputs = self._function(**self._arrays(self._sent))
        self._graph = captured
        return captured

    def run(self) -> Any:
        """Does not wait. The next run overwrites the outputs. Uncaptured, it calls the function."""
        self._sent.copy_(self._staged)
        if self._graph is None:
            return self._function(**self._arrays(self._sent))
        self._graph.replay()
        return self._outputs


def compile_stages(stages: Sequence[Stage]) -> Iterator[None]:
    """Captures one after another, compiles them side by side, and yields as each is ready.

    The first is also run. What a model makes on its first call and then keeps is a result of that
    graph, which the others read.
    """
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
        compiles = [pool.submit(stage.capture().instantiate) for stage in stages]
        for each in compiles:
            yield each.result()
    stages[0].run()
