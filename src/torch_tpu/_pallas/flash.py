"""Flash attention in Pallas (Dao, "FlashAttention-2", 2023), with the meaning of ir::Attention."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

Arrays = dict[str, Any]
# The batch, the query head, and the numbers of a block of rows and of a block of columns.
Place = tuple[Any, Any, Any, Any]

_ALONG_ROWS = ("query", "output", "output_grad", "query_grad", "log_sum_exp", "expected")


@dataclasses.dataclass(frozen=True)
class Problem:
    behind: int
    ahead: int
    precision: lax.Precision
    block: int
    rows: int
    columns: int
    # How many query heads share a key head.
    group: int

    def blocks_seen(self, x: Arrays) -> Any:
        """[batch, blocks of queries, blocks of keys]: false where no query sees a key."""

        def extremes(y: Any, length: int, shape: tuple[int, ...]) -> tuple[Any, Any]:
            y = y.reshape(len(y), -1)
            y = jnp.where(jnp.arange(y.shape[1]) < length, y, y[:, length - 1, None])
            y = y.reshape(len(y), -1, self.block)
            return y.min(2).reshape(len(y), *shape), y.max(2).reshape(len(y), *shape)

        batch, _, rows, _ = x["query"].shape
        first, last = extremes(x.get("positions", jnp.arange(rows)[None]), self.rows, (-1, 1))
        left = jnp.arange(0, x["key"].shape[2], self.block)
        seen = (left <= last + self.ahead) & (first < left + self.block + self.behind)
        seen &= left < x["key_count"][0]
        if "query_segments" in x:
            least, most = extremes(x["query_segments"], self.rows, (-1, 1))
            low, high = extremes(x["key_segments"], self.columns, (1, -1))
            seen &= (least <= high) & (low <= most)
        return jnp.broadcast_to(seen, (batch, *seen.shape[1:]))

    def dot(self, a: Any, b: Any, axes: tuple[int, int]) -> Any:
        return lax.dot_general(
            a.astype(b.dtype), b, (((axes[0],), (axes[1],)), ((), ())), self.precision, jnp.float32
        )

    def scores(self, refs: Arrays, row: Any, column: Any) -> Any:
        x = self.dot(refs["query"][...], refs["key"][...], (1, 1)) * refs["scale"][0]
        if "bias" in refs:
            x += refs["bias"][...].astype(jnp.float32)
        rows = row * self.block + lax.broadcasted_iota(jnp.int32, x.shape, 0)
        columns = column * self.block + lax.broadcasted_iota(jnp.int32, x.shape, 1)
        visible = (columns < refs["key_count"][0]) & (rows < self.rows)
        own = refs["positions"][...] if "positions" in refs else rows
        visible &= (columns <= own + self.ahead) & (own <= columns + self.behind)
        if "query_segments" in refs:
            visible &= refs["query_segments"][...] == refs["key_segments"][...]
        return jnp.where(visible, x, -jnp.inf)

    def weights_and_scores_grad(self, refs: Arrays, row: Any, column: Any) -> tuple[Any, Any]:
        weights = jnp.exp(self.scores(refs, row, column) - refs["log_sum_exp"][...])
        weights_grad = self.dot(refs["output_grad"][...], refs["value"][...], (1, 1))
        return weights, weights * (weights_grad - refs["expected"][...]) * refs["scale"][0]

    def block_of(self, name: str, x: Any, place: Callable[..., Place]) -> pl.BlockSpec:
        shape: tuple[int | None, ...]
        if name == "bias":
            shape = (None, None, *(min(size, self.block) for size in x.shape[2:]))
        elif name.endswith(("segments", "positions")):
            shape = (None, *(min(size, self.block) for size in x.shape[1:]))
        else:
            shape = (None, None, self.block, x.shape[3])

        def index(*grid: Any) -> tuple[Any, ...]:
            batch, head, row, column = place(*grid)
            if name == "bias":
                return tuple(i if n > 1 else 0 for i, n in zip(place(*grid), x.shape, strict=True))
            if name.endswith(("segments", "positions")):
                return (batch, 0, column) if name == "key_segments" else (batch, row, 0)
            if name in _ALONG_ROWS:
                return batch, head, row, 0
            return batch, lax.div(head, self.group), column, 0

        return pl.BlockSpec(shape, index)

    def launch(
        self,
        kernel: Callable[..., None],
        grid: tuple[int, ...],
        place: Callable[..., Place],
        seen: Any,
        inputs: Arrays,
        outputs: Arrays,
        sums: dict[str, int],
    ) -> Any:
        """The grid's axes after the third run in order, and add to the `sums` of that width.
        `seen` is over its first, third and last axes."""
        step = jnp.arange(seen.shape[2], dtype=jnp.int32)
        first, last = jnp.where(seen, step, len(step) - 1).min(2), jnp.where(seen, step, -1).max(2)
        spans = jnp.stack([first, last], 2).ravel()
        blocked = {name: x for name, x in inputs.items() if name not in ("key_count", "scale")}
        names = ["spans", "key_count", "scale", *blocked, *outputs, *sums]
        order: Any = ("parallel",) * 3 + ("arbitrary",) * (len(grid) - 3)
        return pl.pallas_call(
            lambda *refs: kernel(self, dict(zip(names, refs, strict=True))),
            out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs.values()],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                grid=grid,
                in_specs=[
                    pl.BlockSpec(memory_space=pltpu.SMEM),
                    *(self.block_of(name, x, place) for name, x in blocked.items()),
                ],
                out_specs=[self.block_of(name, x, place) for name, x in outputs.items()],
                scratch_shapes=[pltpu.VMEM((self.block, n), jnp.float32) for n in sums.values()],
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=order),
            name=f"flash_attention{kernel.__name__}",
        )(spans, inputs["key_count"], inputs["scale"], *blocked.values())


def _span(spans: Any, line: Any) -> tuple[Any, Any]:
    """The first and the last step that sees anything. The last is -1 if there is none."""
    return spans[2 * line], spans[2 * line + 1]


def _is_seen(refs: Arrays, step: Any) -> Any:
    first, last = _span(refs["spans"], pl.program_id(0) * pl.num_programs(2) + pl.program_id(2))
    return (first <= step) & (step <= last)


def _nearest(step: Any, span: tuple[Any, Any]) -> Any:
    return jnp.maximum(jnp.minimum(step, span[1]), span[0])


def _is_last(axis: int) -> Any:
    return pl.program_id(axis) == pl.num_programs(axis) - 1


def _finite(peak: Any) -> Any:
    """A row that may attend to nothing gives zeros, not NaN."""
    return jnp.where(peak == -jnp.inf, 0.0, peak)


def _fill(ref: Any, value: float) -> None:
    ref[...] = jnp.full(ref.shape, value, ref.dtype)


def _store(ref: Any, value: Any) -> None:
    ref[...] = value.astype(ref.dtype)


def _forward(p: Problem, refs: Arrays) -> None:
    row, column = pl.program_id(2), pl.program_id(3)
    peak, total, mixed = refs["peak"], refs["total"], refs["mixed"]

    @pl.when(column == 0)
    def _() -> None:
        _fill(peak, -jnp.inf)
        _fill(total, 0)
        _fill(mixed, 0)

    @pl.when(_is_seen(refs, column))
    def _() -> None:
        scores = p.scores(refs, row, column)
        new_peak = jnp.maximum(peak[...], scores.max(1, keepdims=True))
        weights = jnp.exp(scores - _finite(new_peak))
        decay = jnp.exp(peak[...] - _finite(new_peak))
        total[...] = total[...] * decay + weights.sum(1, keepdims=True)
        mixed[...] = mixed[...] * decay + p.dot(weights, refs["value"][...], (1, 0))
        peak[...] = new_peak

    @pl.when(_is_last(3))
    def _() -> None:
        divisor = jnp.where(total[...] == 0, 1.0, total[...])
        _store(refs["output"], mixed[...] / divisor)
        _store(refs["log_sum_exp"], _finite(peak[...]) + jnp.log(divisor))


def _query_grad(p: Problem, refs: Arrays) -> None:
    row, column = pl.program_id(2), pl.program_id(3)
    pl.when(column == 0)(lambda: _fill(refs["sum"], 0))

    @pl.when(_is_seen(refs, column))
    def _() -> None:
        _, scores_grad = p.weights_and_scores_grad(refs, row, column)
        refs["sum"][...] += p.dot(scores_grad, refs["key"][...], (1, 0))

    pl.when(_is_last(3))(lambda: _store(refs["query_grad"], refs["sum"][...]))


def _key_and_value_grad(p: Problem, refs: Arrays) -> None:
    column, member, row = pl.program_id(2), pl.program_id(3), pl.program_id(4)

    @pl.when((member == 0) & (row == 0))
    def _() -> None:
        _fill(refs["key_sum"], 0)
        _fill(refs["value_sum"], 0)

    @pl.when(_is_seen(refs, row))
    def _() -> None:
        weights, scores_grad = p.weights_and_scores_grad(refs, row, column)
        refs["key_sum"][...] += p.dot(scores_grad.T, refs["query"][...], (1, 0))
        refs["value_sum"][...] += p.dot(weights.T, refs["output_grad"][...], (1, 0))

    @pl.when(_is_last(3) & _is_last(4))
    def _() -> None:
        _store(refs["key_grad"], refs["key_sum"][...])
        _store(refs["value_grad"], refs["value_sum"][...])


def _in_whole_blocks(given: Arrays, block: int) -> Arrays:
    """All but the mask, whose copy would be large. What lies beyond it is never visible."""

    def padded(x: Any, axis: int) -> Any:
        return jnp.pad(x, [(0, -n % block if i == axis else 0) for i, n in enumerate(x.shape)])

    x = {name: given[name].reshape(1) for name in ("key_count", "scale")}
    is_key = (jnp.arange(given["key"].shape[2]) < given["key_count"])[:, None]
    x["query"] = padded(given["query"], 2)
    x |= {name: padded(jnp.where(is_key, given[name], 0), 2) for name in ("key", "value")}
    if "bias" in given:
        x["bias"] = given["bias"]
    if "positions" in given:
        x["positions"] = padded(given["positions"][:, :, None], 1)
    if "query_segments" in given:
        x["query_segments"] = padded(given["query_segments"][:, :, None], 1)
        x["key_segments"] = padded(given["key_segments"][:, None, :], 2)
    if "output_grad" in given:
        product = given["output_grad"].astype(jnp.float32) * given["output"]
        x["output_grad"] = padded(given["output_grad"], 2)
        x["log_sum_exp"] = padded(given["log_sum_exp"][..., None], 2)
        x["expected"] = padded(product.sum(3, keepdims=True), 2)
    return x


def attention(given: Arrays, behind: int, ahead: int, exact: int) -> list[Any]:
    batch, heads, rows, depth = given["query"].shape
    _, key_heads, columns, value_depth = given["value"].shape
    dtype = given["query"].dtype
    is_wide = dtype == jnp.float32
    precision = lax.Precision.HIGHEST if exact and is_wide else lax.Precision.DEFAULT
    p = Problem(
        behind, ahead, precision, 256 if is_wide else 512, rows, columns, heads // key_heads
    )
    x = _in_whole_blocks(given, p.block)
    row_blocks, column_blocks = pl.cdiv(rows, p.block), pl.cdiv(columns, p.block)

    # A step that sees nothing names the block of a neighbour that does, so nothing is fetched.
    def by_rows(batch: Any, head: Any, row: Any, column: Any, spans: Any, _: Any) -> Place:
        return batch, head, row, _nearest(column, _span(spans, batch * row_blocks + row))

    def by_columns(
        batch: Any, key_head: Any, column: Any, member: Any, row: Any, spans: Any, _: Any
    ) -> Place:
        row = _nearest(row, _span(spans, batch * column_blocks + column))
        return batch, key_head * p.group + member, row, column

    grid, seen = (batch, heads, row_blocks, column_blocks), p.blocks_seen(x)
    if "output_grad" not in given:
        lines = x["query"].shape[:3]
        outputs = {
            "output": jax.ShapeDtypeStruct((*lines, value_depth), dtype),
            "log_sum_exp": jax.ShapeDtypeStruct((*lines, 1), jnp.float32),
        }
        sums = {"peak": 1, "total": 1, "mixed": value_depth}
        output, log_sum_exp = p.launch(_forward, grid, by_rows, seen, x, outputs, sums)
        return [output[:, :, :rows], log_sum_exp[:, :, :rows, 0]]

    (query_grad,) = p.launch(
        _query_grad, grid, by_rows, seen, x, {"query_grad": x["query"]}, {"sum": depth}
    )
    key_grad, value_grad = p.launch(
        _key_and_value_grad,
        (batch, key_heads, column_blocks, p.group, row_blocks),
        by_columns,
        seen.swapaxes(1, 2),
        x,
        {"key_grad": x["key"], "value_grad": x["value"]},
        {"key_sum": depth, "value_sum": value_depth},
    )
    return [query_grad[:, :, :rows], key_grad[:, :, :columns], value_grad[:, :, :columns]]
