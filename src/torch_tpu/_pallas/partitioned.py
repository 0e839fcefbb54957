"""Runs a JAX function of whole arrays on the shards that the ranks hold.

Its jaxpr is cut at each `shard_map`, and the body of that at each collective. What lies between is
exported as a function of one device, and the collectives are those of torch.distributed. The body
of a `shard_map` gets shards. Anything outside one gets whole arrays, which are gathered for it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy
import torch
import torch.distributed as dist
from jax.extend import core

from torch_tpu._api import exchanges
from torch_tpu._pallas import calls, meshes
from torch_tpu._pallas.meshes import Ranks, Shard, Spec, axes_of

_REDUCTIONS = {"psum": "SUM", "psum_invariant": "SUM", "pmax": "MAX", "pmin": "MIN"}
_GATHERS = ("all_gather", "all_gather_invariant")
_CUTS = (*_REDUCTIONS, *_GATHERS, "reduce_scatter", "all_to_all", "ppermute", "shard_map")
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")


class NeedsHardware(NotImplementedError):
    """The ranks would have to talk from inside a kernel, a loop or a branch."""


def _inner(equation: Any) -> Any:
    return next(iter(core.jaxprs_in_params(equation.params)))


def _involves_ranks(equation: Any, axes: tuple[str, ...]) -> bool:
    name, given = equation.primitive.name, equation.params
    if name == "axis_index":
        return bool(set(axes_of(given["axis_name"])) & set(axes))
    return (
        name in _CUTS
        or any(type(effect).__name__ == "CommsEffect" for effect in equation.effects)
        or any(
            _involves_ranks(each, axes)
            for jaxpr in core.jaxprs_in_params(given)
            for each in jaxpr.eqns
        )
    )


@dataclasses.dataclass(eq=False)
class _Local:
    """Equations that one device computes by itself."""

    eqns: list[Any]
    invars: list[Any]
    outvars: list[Any]

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(self.invars, arrays, strict=True))
        for equation in self.eqns:
            operands = [
                x.val if isinstance(x, core.Literal) else values[x] for x in equation.invars
            ]
            if equation.primitive.name in ("pvary", "sharding_constraint", "reshard"):
                results = operands
            else:
                params = equation.primitive.get_bind_params(equation.params)
                results = equation.primitive.bind(*operands, **params)
                results = results if equation.primitive.multiple_results else [results]
            values.update(zip(equation.outvars, results, strict=True))
        return [values[x] for x in self.outvars]

    def call(self, chip: str) -> calls.Call:
        dtypes = [getattr(torch, x.aval.dtype.name) for x in self.invars]
        stand_ins = [
            torch.empty(x.aval.shape, dtype=dtype, device="meta")
            for x, dtype in zip(self.invars, dtypes, strict=True)
        ]
        return calls.Call.of(self, tuple(stand_ins), {}, chip)


@functools.lru_cache(1024)
def _steps(jaxpr: Any, axes: tuple[str, ...]) -> list[Any]:
    """Each is a _Local, or an equation that involves the ranks."""
    steps: list[Any] = []
    groups = itertools.groupby(jaxpr.eqns, lambda each: _involves_ranks(each, axes))
    needed = {x for x in jaxpr.outvars if isinstance(x, core.Var)}
    for involves_ranks, eqns in reversed([(key, list(group)) for key, group in groups]):
        used = [x for each in eqns for x in each.invars if isinstance(x, core.Var)]
        made = dict.fromkeys(x for each in eqns for x in each.outvars)
        if involves_ranks:
            steps[:0] = eqns
        elif outputs := [x for x in made if x in needed]:
            steps.insert(
                0, _Local(eqns, [x for x in dict.fromkeys(used) if x not in made], outputs)
            )
        needed.update(used)
    return steps


def result_specs(jaxpr: Any) -> list[Spec]:
    """How the results are sharded if nobody says: as a `shard_map` leaves them, or else whole."""
    specs: dict[Any, Spec] = {}
    for equation in jaxpr.eqns:
        if equation.primitive.name == "shard_map":
            found = list(map(meshes.normalised, equation.params["out_specs"]))
            specs.update(zip(equation.outvars, found, strict=True))
        elif equation.primitive.name in _CALLS:
            specs.update(zip(equation.outvars, result_specs(_inner(equation)), strict=True))
    return [specs.get(x, ()) if isinstance(x, core.Var) else () for x in jaxpr.outvars]


def export(name: str, jaxpr: Any, mesh: Any, chip: str) -> None:
    """Exports every part, so that no rank fails between two collectives."""
    for step in _steps(jaxpr, tuple(mesh.shape)):
        if isinstance(step, _Local):
            calls.exported(step.call(chip), name)
        elif step.primitive.name in ("shard_map", *_CALLS):
            export(name, _inner(step), mesh, chip)
        elif step.primitive.name not in (*_CUTS, "axis_index"):
            raise NeedsHardware(
                f"{name} involves other ranks from inside a {step.primitive.name}, which needs one "
                "program across real chips and is not offered. Put jax.lax's collectives and "
                "axis_index between kernels and loops, or use torch.distributed between ops"
            )
        elif step.params.get("axis_index_groups") or (
            step.primitive.name in ("ppermute", "all_to_all")
            and len(axes_of(step.params["axis_name"])) > 1
        ):
            raise NeedsHardware(
                f"{name}: {step.primitive.name} is offered for one whole axis of the mesh at a "
                "time. Make a mesh that has such an axis"
            )


class Job:
    def __init__(self, name: str, ranks: Ranks, chip: str) -> None:
        self._name, self._ranks, self._chip = name, ranks, chip

    def run(self, closed: Any, shards: list[Shard], specs: list[Spec]) -> list[torch.Tensor]:
        results = self._evaluate(closed.jaxpr, closed.consts, shards)
        # An op may not return its input, or a view.
        return [
            self._ranks.as_sharded(x, spec).clone(memory_format=torch.contiguous_format)
            for x, spec in zip(results, specs, strict=True)
        ]

    def _evaluate(self, jaxpr: Any, consts: Sequence[Any], shards: list[Shard]) -> list[Shard]:
        values = dict(zip(jaxpr.invars, shards, strict=True))
        values.update(zip(jaxpr.constvars, map(_upload, consts, jaxpr.constvars), strict=True))

        def read(x: Any) -> Shard:
            return _upload(x.val, x) if isinstance(x, core.Literal) else values[x]

        for step in _steps(jaxpr, tuple(self._ranks.place)):
            results = self._step(step, list(map(read, step.invars)))
            values.update(zip(step.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _step(self, step: Any, operands: list[Shard]) -> list[Shard]:
        if isinstance(step, _Local):
            whole = [self._ranks.as_sharded(x, ()) for x in operands]
            return list(map(Shard, calls.record(self._name, step.call(self._chip), whole)))
        name, given = step.primitive.name, step.params
        if name in _CALLS:
            closed = next((x for x in given.values() if isinstance(x, core.ClosedJaxpr)), None)
            return self._evaluate(_inner(step), closed.consts if closed else (), operands)
        if name == "shard_map":
            inputs, outputs = (map(meshes.normalised, given[x]) for x in ("in_specs", "out_specs"))
            local = [Shard(x) for x in map(self._ranks.as_sharded, operands, inputs)]
            results = self._evaluate(_inner(step), (), local)
            return list(map(Shard, (x.tensor for x in results), outputs))
        axes = axes_of(given["axes"] if name in _REDUCTIONS else given["axis_name"])
        if name == "axis_index":
            sizes, place = self._ranks.mesh.shape, self._ranks.place
            index = functools.reduce(lambda i, axis: i * sizes[axis] + place[axis], axes, 0)
            return [Shard(torch.tensor(index, dtype=torch.int32).to("tpu"))]
        return [Shard(self._exchange(name, given, axes, x.tensor)) for x in operands]

    def _exchange(
        self, name: str, given: Any, axes: Sequence[str], x: torch.Tensor
    ) -> torch.Tensor:
        if name in _GATHERS:
            dim = given["all_gather_dimension"]
            return self._ranks.gather(x if given["tiled"] else x.unsqueeze(dim), dim, axes)
        groups = list(map(self._ranks.group, axes))
        if name in _REDUCTIONS:
            x = x.clone(memory_format=torch.contiguous_format)
            for group in groups:
                dist.all_reduce(x, getattr(dist.ReduceOp, _REDUCTIONS[name]), group)
            return x
        if name == "reduce_scatter":
            dim = given["scatter_dimension"]
            for group in groups:
                x = exchanges.reduce_scatter_dim(x, dim, group)
            return x if given["tiled"] else x.squeeze(dim)
        [group] = groups
        if name == "ppermute":
            return _permute(x, given["perm"], group)
        split, joined = given["split_axis"], given["concat_axis"]
        sent = x.unflatten(split, (group.size(), -1)).movedim(split, 0).contiguous()
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return torch.cat(received.unbind(), joined)


def _permute(x: torch.Tensor, pairs: Sequence[tuple[int, int]], group: Any) -> torch.Tensor:
    """A rank that nobody sends to gets zeros."""
    ranks, own = range(group.size()), group.rank()
    sent = [int((own, other) in pairs) for other in ranks]
    received = [int((other, own) in pairs) for other in ranks]
    arrived = x.new_empty(sum(received), *x.shape)
    dist.all_to_all_single(arrived, x[None][: sum(sent)].contiguous(), received, sent, group)
    return arrived[0] if len(arrived) else torch.zeros_like(x)


def _upload(value: Any, variable: Any) -> Shard:
    array = numpy.array(value, variable.aval.dtype)
    raw = torch.from_numpy(array.reshape(-1).view(numpy.uint8))
    return Shard(raw.view(getattr(torch, array.dtype.name)).view(array.shape).to("tpu"))
