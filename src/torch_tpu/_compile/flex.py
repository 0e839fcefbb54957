"""The device's kernels for flex_attention: one loop over the tiles that the block mask leaves.

The softmax is kept as it goes, as in csrc/lower/attention.cc. The user's functions see one tile.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.fx import GraphModule, Node
from torch.nn import functional

from torch_tpu import _C

_TILE, _LONGEST_WHOLE = 256, 512
_SKIPPED, _PARTIAL, _FULL = 0, 1, 2


def _for_each_score(
    function: Callable[..., Any], own: int, shared: int, out_dims: Any = 0, after: int = 0
) -> Callable[..., Any]:
    """It takes `own` values of a score, its four coordinates, `after` more, and `shared` others."""
    for axis in (3, 2, 1, 0):
        coordinates = [0 if i == axis else None for i in range(4)]
        in_dims = (*[0] * own, *coordinates, *[0] * after, *[None] * shared)
        function = torch.vmap(function, in_dims, out_dims)
    return function


class _Axis:
    """The queries or the keys, in tiles."""

    def __init__(self, length: int, block: int, device: torch.device) -> None:
        self.length, self.block, self.device = length, block, device
        self.size = _TILE if length > _LONGEST_WHOLE else max(length, 1)
        self.count = -(-length // self.size)

    def split(self, x: Tensor) -> Tensor:
        """From [batch, heads, length, features] to a first axis of tiles."""
        padded = functional.pad(x, (0, 0, 0, self.count * self.size - self.length))
        return torch.unflatten(padded, 2, (self.count, self.size)).movedim(2, 0)

    def join(self, x: Tensor) -> Tensor:
        return x.movedim(0, 2).flatten(2, 3)[:, :, : self.length]

    def positions(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        """Those past the end repeat the last, so that the user's functions may index with them."""
        index = tile * self.size + torch.arange(self.size, device=self.device)
        return index.clamp(max=self.length - 1), index < self.length

    def overlaps(self, blocks: int) -> Tensor:
        first = torch.arange(self.count, device=self.device)[:, None] * self.size
        block = torch.arange(blocks, device=self.device)
        return ((first // self.block <= block) & (block * self.block < first + self.size)).float()


def _listed(counts: Tensor, indices: Tensor, blocks: int) -> Tensor:
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    places = torch.where(is_used, indices, blocks).long().clamp(0, blocks)
    return is_used.new_zeros(*counts.shape, blocks + 1).scatter(-1, places, True)[..., :blocks]


class _Problem:
    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        block_mask: Sequence[Any],
        scale: float,
        mask_buffers: Sequence[Any],
    ) -> None:
        (self.batch, self.heads), device = query.shape[:2], query.device
        if len(key) not in (1, self.batch):
            raise RuntimeError(f"Bq and Bkv must broadcast. Got Bq={self.batch} and Bkv={len(key)}")
        *_, row_block, column_block, self._mask_mod = block_mask
        self.rows = _Axis(query.shape[2], row_block, device)
        self.columns = _Axis(key.shape[2], column_block, device)
        self.query = self.rows.split(query)
        self.key, self.value = (
            self.columns.split(x.expand(self.batch, -1, -1, -1)) for x in (key, value)
        )
        self.scale, self._mask_buffers = scale, mask_buffers
        self.wide = torch.promote_types(query.dtype, torch.float32)

        counts, indices, full_counts, full_indices = block_mask[2:6]
        blocks = -(-key.shape[2] // column_block)
        kinds = _listed(counts.to(device), indices.to(device), blocks).to(torch.int8) * _PARTIAL
        if full_counts is not None:
            is_full = _listed(full_counts.to(device), full_indices.to(device), blocks)
            kinds = torch.where(is_full, _FULL, kinds)
        self._kinds = kinds.view(*[1] * (4 - kinds.dim()), *kinds.shape)

    def each_tile(
        self, initial: list[Tensor], body: Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]
    ) -> list[Tensor]:
        turn = self._kinds.new_zeros(1, dtype=torch.int64)
        if (tiles := self.rows.count * self.columns.count) <= 1:
            return body(turn, turn, initial) if tiles else initial
        is_seen = (self._kinds != _SKIPPED).any(0).any(0).float()
        shared = self.rows.overlaps(len(is_seen)) @ is_seen
        is_unseen = (shared @ self.columns.overlaps(is_seen.shape[1]).T).flatten() == 0
        order, count = is_unseen.byte().argsort(stable=True), (~is_unseen).sum()

        def advance(state: list[Tensor]) -> list[Tensor]:
            tile = order.index_select(0, state[0])
            row, column = tile // self.columns.count, tile % self.columns.count
            return [state[0] + 1, *body(row, column, state[1:])]

        def goes_on(state: list[Tensor]) -> list[Tensor]:
            return [state[0][0] < count]

        return _C.record_while_loop(goes_on, advance, [turn, *initial], [])[1:]

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """In the model's dtype, and not rounded to it."""
        a, b = (x.to(self.query.dtype).flatten(0, 1) for x in (a, b))
        y = torch.bmm(a, b) if a.dtype == self.wide else torch.bmm(a, b, self.wide)
        return torch.unflatten(y, 0, (self.batch, -1))

    def grouped(self, x: Tensor) -> Tensor:
        """The queries that share a key head are the rows of one product."""
        return x.reshape(self.batch, self.key.shape[2], -1, x.shape[3])

    def times_keys(self, x: Tensor, keys: Tensor) -> Tensor:
        return self.product(self.grouped(x), keys).view(*x.shape[:3], -1)

    def scores(self, row: Tensor, column: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        """A tile before the user's change, its coordinates, and which of it is visible."""
        (i, is_row), (j, is_column) = self.rows.positions(row), self.columns.positions(column)
        place = [*(torch.arange(n, device=i.device) for n in (self.batch, self.heads)), i, j]
        kind = self._kinds.index_select(3, j // self.columns.block)
        kind = kind.index_select(2, i // self.rows.block)
        with TransformGetItemToIndex():
            mask_mod = _for_each_score(self._mask_mod, 0, len(self._mask_buffers))
            is_allowed = mask_mod(*place, *self._mask_buffers).to(i.device)
        is_visible = torch.where(is_allowed, kind != _SKIPPED, kind == _FULL)
        scores = self.times_keys(_part(self.query, row), _part(self.key, column).mT) * self.scale
        return scores, place, is_visible & is_row[:, None] & is_column


def _part(x: Tensor, tile: Tensor) -> Tensor:
    return x.index_select(0, tile)[0]


def _with_part(x: Tensor, tile: Tensor, part: Tensor) -> Tensor:
    return x.index_copy(0, tile, part[None])


def _finite(peak: Tensor) -> Tensor:
    return peak.masked_fill(peak == -math.inf, 0)


def _like(model: Tensor, x: Tensor) -> Tensor:
    """Tracing promises the order in memory of the model."""
    order = sorted(range(3), key=lambda axis: -model.stride()[axis])
    return torch.empty_permuted(x.shape, [*order, 3], dtype=model.dtype, device=x.device).copy_(x)


def _modified(
    score_mod: Any, scores: Tensor, place: list[Tensor], is_visible: Tensor, buffers: Sequence[Any]
) -> Tensor:
    with TransformGetItemToIndex():
        changed = _for_each_score(score_mod, 1, len(buffers))(scores, *place, *buffers)
    return torch.where(is_visible, changed.to(scores.dtype), -math.inf)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the output, and the log-sum-exp and the greatest of each row's scores to the base 2."""
    p = _Problem(query, key, value, block_mask, scale, mask_buffers)

    def add_tile(row: Tensor, column: Tensor, state: list[Tensor]) -> list[Tensor]:
        scores = _modified(score_mod, *p.scores(row, column), score_buffers)
        before, total, mixed = (_part(x, row) for x in state)
        peak = before.maximum(scores.amax(3, keepdim=True))
        weights, decay = (scores - _finite(peak)).exp(), (before - _finite(peak)).exp()
        total = total * decay + weights.sum(3, keepdim=True)
        mixed = mixed * decay + p.times_keys(weights, _part(p.value, column))
        return [_with_part(x, row, y) for x, y in zip(state, (peak, total, mixed), strict=True)]

    initial = [
        query.new_full((*p.query.shape[:4], width), fill, dtype=p.wide)
        for width, fill in ((1, -math.inf), (1, 0), (value.shape[3], 0))
    ]
    peak, total, mixed = map(p.rows.join, p.each_tile(initial, add_tile))
    output = _like(query, mixed / total.masked_fill(total == 0, 1))
    return output, (peak + total.log())[..., 0] / math.log(2), peak[..., 0] / math.log(2)


class _Joint:
    """The derivative of a score_mod. For a tensor that it indexes, PyTorch's graph would fill a
    gradient of the whole size in each tile. This gives the indices and the values instead."""

    def __init__(self, module: GraphModule) -> None:
        scatter, add = torch.ops.flex_lib.zeros_and_scatter.default, torch.ops.aten.add.Tensor
        graph = torch.fx.Graph()
        results: Any = graph.graph_copy(module.graph, {})
        summed: set[Node] = set()
        for node in graph.nodes:
            if node.target is scatter or not summed.isdisjoint(node.all_input_nodes):
                summed.add(node)

        def terms(node: Any) -> list[Any]:
            is_sum = node in summed and node.target is add and not node.kwargs
            return [term for x in node.args for term in terms(x)] if is_sum else [node]

        outputs, out_dims = [results[0]], list[int | None]([0])
        # For each term: its tensor, and its count of indices; or -1 if it is summed already.
        self._terms: list[tuple[int, int]] = []
        # The first five are for the score and its four coordinates.
        for owner, gradient in enumerate(results[5:]):
            for term in terms(gradient) if gradient is not None else ():
                is_direct = term.target is scatter and summed.isdisjoint(term.all_input_nodes)
                is_summed = term in summed and not is_direct
                parts = [term.args[2], *term.args[1]] if is_direct else [term]
                outputs += parts
                out_dims += [None if is_summed else 0] * len(parts)
                self._terms.append((owner, -1 if is_summed else len(parts) - 1))
        self.owners = sorted({owner for owner, _ in self._terms})
        self._reaches_score = outputs[0] is not None
        outputs[0] = outputs[0] or next(iter(graph.nodes))
        graph.output(tuple(outputs))
        graph.eliminate_dead_code()
        shared = len(results) - 5
        self._run = _for_each_score(GraphModule(module, graph), 1, shared, tuple(out_dims), after=1)

    def __call__(
        self, arguments: Sequence[Any], is_visible: Tensor, sums: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Gives the gradient of the scores, and adds to those of the `owners`."""
        with TransformGetItemToIndex():
            outputs = iter(self._run(*arguments))
        scores_grad = torch.where(is_visible & self._reaches_score, next(outputs), 0)
        totals = dict(zip(self.owners, sums, strict=True))
        for owner, count in self._terms:
            values = next(outputs).to(totals[owner].dtype)
            indices = [next(outputs) for _ in range(count)]
            if count >= 0:
                values = torch.where(is_visible[(..., *[None] * (values.dim() - 4))], values, 0)
                for axis in (a for a in range(4) if all(x.stride(a) == 0 for x in indices)):
                    values = values.sum(axis, keepdim=True)
                    indices = [x.narrow(axis, 0, 1) for x in indices]
            totals[owner] = (
                totals[owner].index_put(tuple(indices), values, accumulate=True)
                if indices
                else totals[owner] + values.reshape(totals[owner].shape)
            )
        return scores_grad, list(totals.values())


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    output_grad: Tensor | None,
    log_sum_exp_grad: Tensor | None,
    score_mod: Any,
    joint_graph: GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor | None, ...]]:
    p, joint = _Problem(query, key, value, block_mask, scale, mask_buffers), _Joint(joint_graph)
    output_grad = torch.zeros_like(output) if output_grad is None else output_grad
    expected = (output.to(p.wide) * output_grad.to(p.wide)).sum(3)
    if log_sum_exp_grad is not None:
        expected = expected - log_sum_exp_grad / math.log(2)
    per_row = _finite(log_sum_exp * math.log(2))[..., None], expected[..., None], output_grad
    saved = [p.rows.split(x) for x in per_row]

    def add_tile(row: Tensor, column: Tensor, state: list[Tensor]) -> list[Tensor]:
        scores, place, is_visible = p.scores(row, column)
        logarithm, mean, grad = (_part(x, row) for x in saved)
        weights = (_modified(score_mod, scores, place, is_visible, score_buffers) - logarithm).exp()
        changed_grad = weights * (p.times_keys(grad, _part(p.value, column).mT) - mean)
        arguments = scores, *place, changed_grad, *score_buffers
        scores_grad, others = joint(arguments, is_visible, state[3:])
        scores_grad = scores_grad * scale
        shares = (
            (row, p.times_keys(scores_grad, _part(p.key, column))),
            (column, p.product(p.grouped(scores_grad).mT, p.grouped(_part(p.query, row)))),
            (column, p.product(p.grouped(weights).mT, p.grouped(grad))),
        )
        sums = zip(state[:3], shares, strict=True)
        return [*(_with_part(x, tile, _part(x, tile) + y) for x, (tile, y) in sums), *others]

    learned = [score_buffers[owner] for owner in joint.owners]
    initial = [query.new_zeros(x.shape, dtype=p.wide) for x in (p.query, p.key, p.value, *learned)]
    query_grad, key_grad, value_grad, *others = p.each_tile(initial, add_tile)
    found = {i: x.to(score_buffers[i]) for i, x in zip(joint.owners, others, strict=True)}
    return (
        _like(query, p.rows.join(query_grad)),
        _like(key, p.columns.join(key_grad).sum_to_size(key.shape)),
        _like(value, p.columns.join(value_grad).sum_to_size(value.shape)),
        tuple(found.get(i) for i in range(len(score_buffers))),
    )
