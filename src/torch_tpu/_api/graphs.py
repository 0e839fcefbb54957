"""Capture and replay, as `torch.cuda` has them."""

import contextlib
import os
from types import TracebackType

import torch

from torch_tpu import _C
from torch_tpu._api import streams

Pool = tuple[int, int]
_ERROR_MODES = ("global", "thread_local", "relaxed")


def is_current_stream_capturing() -> bool:
    """Whether this thread is capturing a graph, on whichever stream."""
    return _C.is_capturing()


def graph_pool_handle() -> Pool:
    """A token for graphs that share memory. They all do, so it changes nothing."""
    return _C.new_pool()


class TPUGraph:
    """The ops of one thread, which run only when they are replayed, and then as one program."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._graph = _C.Graph()

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in _ERROR_MODES:
            raise ValueError(
                f"expected a capture_error_mode among {', '.join(_ERROR_MODES)}, "
                f"but got {capture_error_mode!r}"
            )
        torch.get_device_module("tpu").init()
        self._graph.begin(pool or (0, 0))

    def capture_end(self) -> None:
        self._graph.end()

    def instantiate(self) -> None:
        """Compiles now, so that no replay does. A graph with collectives waits for its first."""
        self._graph.instantiate()

    def replay(self) -> None:
        self._graph.replay()

    def reset(self) -> None:
        self._graph.reset()

    def pool(self) -> Pool:
        return self._graph.pool()

    def enable_debug_mode(self) -> None:
        """`debug_dump` always works."""

    def debug_dump(self, debug_path: str | os.PathLike[str]) -> None:
        self._graph.dump(os.fspath(debug_path))


class graph:
    """Captures a `with` block into `tpu_graph`. If the block raises, the graph stays empty."""

    def __init__(
        self,
        tpu_graph: TPUGraph,
        pool: Pool | None = None,
        stream: torch.Stream | None = None,
        capture_error_mode: str = "global",
    ) -> None:
        self._graph, self._stream = tpu_graph, stream
        self._pool, self._mode = pool, capture_error_mode

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(streams.stream(self._stream))
            self._graph.capture_begin(self._pool, self._mode)
            self._exits = stack.pop_all()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._exits:
            self._graph.capture_end() if kind is None else self._graph.reset()
