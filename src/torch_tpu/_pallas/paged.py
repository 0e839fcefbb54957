"""Paged attention in Pallas, with the meaning of ir::PagedAttention.

The rows of the query are cut into tiles. A *segment* is the rows of one request within one tile,
and a *step* is a segment against a few of its pages. The grid has one point for each step, so its
length is known only when the program runs, and follows the tokens in use. Steps are in the order of
their rows, so those of a tile follow each other, and its sums stay in the chip's vector memory.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

_TILE_ROWS, _STEP_KEYS, _MOST_PAGES = 32, 256, 8


class _Segments(NamedTuple):
    """Each has a number for each segment. Those that are not in use come last, and take no step."""

    request: Any
    tile: Any
    # The positions of the oldest key that it sees, and of the one after the newest.
    oldest: Any
    stop: Any
    first_step: Any
    last_step: Any

    def find(self, step: Any) -> Any:
        count = self.last_step.shape[0]
        found = jnp.int32(0)
        for bit in reversed(range(count.bit_length())):
            further = jnp.minimum(found + 2**bit, count - 1)
            found = jnp.where(self.first_step[further] <= step, further, found)
        return found

    def first_key(self, segment: Any, step: Any, keys: int) -> Any:
        return (lax.div(self.oldest[segment], keys) + step - self.first_step[segment]) * keys


def _segments(ends: Any, shifts: Any, rows: int, tile: int, keys: int, window: int) -> _Segments:
    bounds = jnp.sort(jnp.concatenate([ends, jnp.arange(0, rows, tile, dtype=jnp.int32)]))
    low, high = bounds[:-1], jnp.minimum(bounds[1:], ends[-1])
    order = jnp.argsort(high <= low, stable=True)
    low, high = low[order], high[order]
    request = jnp.minimum((ends <= low[:, None]).sum(1), len(ends) - 1)
    oldest = jnp.maximum(low + shifts[request] + 1 - window, 0)
    stop = jnp.maximum(high + shifts[request], 1)
    steps = jnp.where(high > low, (stop - 1) // keys - oldest // keys + 1, 0)
    done = jnp.cumsum(steps)
    return _Segments(request, low // tile, oldest, stop, done - steps, done - 1)


def attention(given: dict[str, Any], window: int, exact: int) -> list[Any]:
    query, pages, table = given["query"], given["pages"], given["table"]
    rows, heads, depth = query.shape
    page_count, _, page_size, features = pages.shape
    key_heads, width = features // depth, table.shape[1]
    group = heads // key_heads
    tile = min(_TILE_ROWS, pl.cdiv(rows, 16) * 16)
    padded = pl.cdiv(rows, tile) * tile
    step_pages = max(min(_STEP_KEYS // page_size, _MOST_PAGES, width), 1)
    keys = step_pages * page_size
    is_exact = exact and query.dtype == jnp.float32
    precision = lax.Precision.HIGHEST if is_exact else lax.Precision.DEFAULT

    ends = lax.cummax(jnp.clip(given["ends"], 0, rows))
    shifts = jnp.clip(given["lengths"], 0, width * page_size) - ends
    segments = _segments(ends, shifts, rows, tile, keys, window)
    factors = jnp.stack([given["scale"], given.get("soft_cap", given["scale"])])

    # The queries that share a key head are the rows of one product.
    grouped = jnp.pad(query, [(0, padded - rows), (0, 0), (0, 0)])
    grouped = grouped.reshape(padded, key_heads, group, depth).swapaxes(0, 1)
    grouped = grouped.reshape(key_heads, padded * group, depth)
    row = jnp.arange(padded * group, dtype=jnp.int32)[:, None] // group
    owner = (ends <= row).sum(1, keepdims=True)
    position = row + shifts[jnp.minimum(owner, len(ends) - 1)]
    sinks = given.get("sinks", jnp.full(heads, -jnp.inf)).reshape(key_heads, group)
    sinks = jnp.tile(sinks, (1, tile))[..., None]

    def dot(a: Any, b: Any, axis: int) -> Any:
        contracted = (((1,), (axis,)), ((), ()))
        return lax.dot_general(a.astype(b.dtype), b, contracted, precision, jnp.float32)

    def kernel(_table: Any, found: _Segments, factors: Any, *refs: Any) -> None:
        queries, owners, positions, sinks, held, output, peaks, totals, sums = refs
        step = pl.program_id(0)
        segment = found.find(step)
        before = found.find(jnp.maximum(step - 1, 0))

        @pl.when((step == 0) | (found.tile[before] != found.tile[segment]))
        def _start() -> None:
            peaks[...] = sinks[...]
            totals[...] = jnp.where(sinks[...] == -jnp.inf, 0.0, 1.0)
            sums[...] = jnp.zeros(sums.shape, sums.dtype)

        first = found.first_key(segment, step, keys)
        is_own = owners[...] == found.request[segment]
        key_at = first + lax.broadcasted_iota(jnp.int32, (tile * group, keys), 1)
        is_visible = (key_at <= positions[...]) & (positions[...] - key_at < window)
        # What another request has left in a page may be NaN.
        value_at = first + lax.broadcasted_iota(jnp.int32, (keys, depth), 0)
        is_written = (value_at >= found.oldest[segment]) & (value_at < found.stop[segment])
        for head in range(key_heads):
            columns = slice(head * depth, (head + 1) * depth)
            key, value = (
                jnp.concatenate([page[half, :, columns].astype(query.dtype) for page in held])
                for half in (0, 1)
            )
            scores = dot(queries[head], key, 1) * factors[0]
            if "soft_cap" in given:
                scores = factors[1] * jnp.tanh(scores / factors[1])
            scores = jnp.where(is_visible, scores, -jnp.inf)
            peak = jnp.maximum(peaks[head], scores.max(1, keepdims=True))
            finite = jnp.where(peak == -jnp.inf, 0.0, peak)
            weights, decay = jnp.exp(scores - finite), jnp.exp(peaks[head] - finite)
            total = totals[head] * decay + weights.sum(1, keepdims=True)
            mixed = sums[head] * decay + dot(weights, jnp.where(is_written, value, 0), 0)
            for ref, new in ((peaks, peak), (totals, total), (sums, mixed)):
                ref[head] = jnp.where(is_own, new, ref[head])

        @pl.when(step == found.last_step[segment])
        def _finish() -> None:
            divisor = jnp.where(totals[...] == 0, 1.0, totals[...])
            output[...] = (sums[...] / divisor).astype(output.dtype)

    def tile_of(step: Any, _: Any, found: _Segments) -> Any:
        return found.tile[found.find(step)]

    def page_spec(number: int) -> pl.BlockSpec:
        def index(step: Any, table: Any, found: _Segments) -> tuple[Any, ...]:
            segment = found.find(step)
            # A page past the last that is seen names that one again, and so is not fetched.
            key = found.first_key(segment, step, keys) + number * page_size
            column = lax.div(jnp.minimum(key, found.stop[segment] - 1), page_size)
            page = table[found.request[segment] * width + column]
            return jnp.clip(page, 0, page_count - 1), 0, 0, 0

        return pl.BlockSpec((None, 2, page_size, features), index)

    rows_spec = pl.BlockSpec((key_heads, tile * group, depth), lambda *at: (0, tile_of(*at), 0))
    numbers_spec = pl.BlockSpec((tile * group, 1), lambda *at: (tile_of(*at), 0))
    output = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(grouped.shape, query.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(segments.last_step[-1] + 1,),
            in_specs=[
                pl.BlockSpec(memory_space=pltpu.SMEM),
                rows_spec,
                numbers_spec,
                numbers_spec,
                pl.BlockSpec(sinks.shape, lambda *_: (0, 0, 0)),
                [page_spec(number) for number in range(step_pages)],
            ],
            out_specs=rows_spec,
            scratch_shapes=[
                pltpu.VMEM((key_heads, tile * group, size), jnp.float32) for size in (1, 1, depth)
            ],
        ),
        name="paged_attention",
    )(table.ravel(), segments, factors, grouped, owner, position, sinks, [pages] * step_pages)
    output = jnp.where(row < ends[-1], output, 0).reshape(key_heads, padded, group, depth)
    return [output.swapaxes(0, 1).reshape(padded, heads, depth)[:rows]]
