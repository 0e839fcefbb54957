"""A JAX function that is called with tensors, on one device or on the ranks of a mesh."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_tpu._pallas import calls, chips, meshes, partitioned


def tensors_among(*trees: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, torch.Tensor)]


def _positions(name: str, function: Callable[..., Any], numbers: Sequence[int]) -> list[int]:
    parameters = inspect.signature(function).parameters.values() if numbers else ()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return list(numbers)
    count = len(parameters)
    for number in numbers:
        if not -count <= number < count:
            raise ValueError(
                f"{name}: donate_argnums has {number}, but there are {count} parameters"
            )
    return [number % count for number in numbers]


class Kernel:
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        donate_argnums: Sequence[int],
        mesh: Any = None,
        input_specs: Any = None,
        output_specs: Any = None,
    ) -> None:
        self.name, self.function = name, function
        self.donate_argnums = _positions(name, function, donate_argnums)
        self.mesh, self._input_specs, self._output_specs = mesh, input_specs, output_specs
        self.has_several_ranks = mesh is not None and math.prod(mesh.shape.values()) > 1

    def donated(self, args: Any) -> list[torch.Tensor]:
        return tensors_among([args[i] for i in self.donate_argnums if i < len(args)])

    @contextlib.contextmanager
    def _exporting(self) -> Iterator[None]:
        try:
            yield
        except (meshes.SpecError, partitioned.NeedsHardware):
            raise
        except Exception as error:
            raise ValueError(f"JAX cannot export {self.name} for a TPU: {error}") from error

    def _specs(self, args: Any, kwargs: Any) -> list[meshes.Spec]:
        return meshes.of_arguments(self.name, self._input_specs, [*args, *kwargs.values()])

    def call(self, args: Any, kwargs: Any, chip: str | None = None) -> calls.Call:
        """On a mesh, it is of the whole arrays."""
        call = calls.Call.of(self.function, args, kwargs, chip or chips.for_export())
        if self.has_several_ranks:
            specs = iter(self._specs(args, kwargs))
            leaves = tuple(
                (kind, (meshes.whole_sizes(leaf[0], self.mesh, next(specs)), leaf[1]))
                if kind is torch.Tensor
                else (kind, leaf)
                for kind, leaf in call.leaves
            )
            call = dataclasses.replace(call, leaves=leaves)
        with self._exporting():
            calls.traced(call)
        return call

    def _result_specs(self, call: calls.Call) -> list[meshes.Spec]:
        found = partitioned.result_specs(calls.traced(call)[0].jaxpr)
        if self._output_specs is None:
            return found
        return meshes.of_results(self.name, self._output_specs, len(found))

    def results(self, call: calls.Call) -> list[calls.Type]:
        """What this rank gets."""
        if not self.has_several_ranks:
            return calls.results(call)
        return [
            (dtype, meshes.shard_sizes(sizes, self.mesh, spec))
            for (dtype, sizes), spec in zip(
                calls.results(call), self._result_specs(call), strict=True
            )
        ]

    def export(self, call: calls.Call) -> None:
        with self._exporting():
            if self.has_several_ranks:
                partitioned.export(self.name, calls.traced(call)[0].jaxpr, self.mesh, call.chip)
            else:
                calls.exported(call, self.name)

    def run(
        self, args: Any, kwargs: Any, padded: tuple[Any, Any] | None = None
    ) -> list[torch.Tensor]:
        """`padded` are stand-ins for the arguments, of the sizes to export for."""
        call, tensors = self.call(args, kwargs), tensors_among(args, kwargs)
        if self.has_several_ranks:
            self.results(call)
            self.export(call)
            shards = list(map(meshes.Shard, tensors, self._specs(args, kwargs)))
            job = partitioned.Job(self.name, meshes.Ranks(self.mesh), call.chip)
            return job.run(calls.traced(call)[0], shards, self._result_specs(call))
        own = self.call(*padded) if padded else call
        self.export(own)
        given = set(map(id, self.donated(args)))
        donated = [i for i, x in enumerate(tensors) if id(x) in given]
        return calls.record(self.name, call, tensors, donated, own)

    def as_returned(self, args: Any, kwargs: Any, results: list[torch.Tensor]) -> Any:
        return calls.traced(self.call(args, kwargs))[1].unflatten(results)
