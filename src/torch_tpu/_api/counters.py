"""The counts of compiles under the names that programs for Google's backend use."""

from typing import NamedTuple

from torch_tpu import _C

_COUNTERS = ("compilations", "cache_hits_memory", "cache_hits_disk")
_at_last_clearing = dict.fromkeys(_COUNTERS, 0)


class CacheStats(NamedTuple):
    num_cache_reqs: int
    num_cache_hits: int


def _counts() -> list[int]:
    return [int(_C.metrics()[name]) - _at_last_clearing[name] for name in _COUNTERS]


def _get_cache_stats() -> CacheStats:
    misses, *hits = _counts()
    return CacheStats(misses + sum(hits), sum(hits))


def _get_cache_misses() -> int:
    return _counts()[0]


def _clear_cache() -> None:
    """Forgets the programs in memory, and counts from zero. The disk cache stays."""
    _C.cut()
    _C.forget_programs()
    _at_last_clearing.update({name: int(_C.metrics()[name]) for name in _COUNTERS})
