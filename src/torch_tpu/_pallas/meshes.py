"""JAX's meshes and partition specs, in terms of ranks and their shards."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed as dist
from jax.sharding import Mesh, PartitionSpec
from torch.utils._pytree import tree_leaves

from torch_tpu._api import exchanges
from torch_tpu._api.topology import Rank

# For each leading dimension, the axes of the mesh that split it, from the major to the minor.
Spec = tuple[tuple[str, ...], ...]


class SpecError(ValueError):
    """A partition spec does not suit its mesh or its array."""


class Shard(NamedTuple):
    tensor: torch.Tensor
    spec: Spec = ()


def axes_of(names: Any) -> tuple[str, ...]:
    return () if names is None else tuple(names) if isinstance(names, (tuple, list)) else (names,)


def normalised(spec: Any) -> Spec:
    dims = [axes_of(names) for names in spec or ()]
    while dims and not dims[-1]:
        dims.pop()
    return tuple(dims)


def of_arguments(name: str, specs: Any, arguments: list[Any]) -> list[Spec]:
    """One for each tensor. They may be given for each argument, or each that has tensors."""
    counts = [sum(isinstance(x, torch.Tensor) for x in tree_leaves(each)) for each in arguments]
    if specs is None or isinstance(specs, PartitionSpec):
        return [normalised(specs)] * sum(counts)
    for repeats in (counts, list(filter(None, counts)), [1] * sum(counts)):
        if len(specs) == len(repeats):
            return [normalised(x) for x, n in zip(specs, repeats, strict=True) for _ in range(n)]
    raise SpecError(f"{name} has {len(specs)} input_partition_specs, but {sum(counts)} tensors")


def of_results(name: str, specs: Any, count: int) -> list[Spec]:
    specs = [specs] * count if isinstance(specs, PartitionSpec) else specs
    if len(specs) != count:
        raise SpecError(f"{name} has {len(specs)} output_partition_specs, but {count} results")
    return list(map(normalised, specs))


def _parts(sizes: Sequence[int], mesh: Any, spec: Any) -> list[int]:
    dims = normalised(spec) if mesh is not None else ()
    names = [name for axes in dims for name in axes]
    if (
        len(dims) > len(sizes)
        or len(set(names)) < len(names)
        or any(name not in mesh.shape for name in names)
    ):
        raise SpecError(
            f"expected a partition spec for sizes {list(sizes)} that names each of the axes "
            f"{tuple(mesh.shape)} at most once, but got {spec}"
        )
    parts = [math.prod(mesh.shape[name] for name in axes) for axes in dims]
    return parts + [1] * (len(sizes) - len(parts))


def whole_sizes(sizes: Sequence[int], mesh: Any, spec: Any) -> tuple[int, ...]:
    return tuple(size * n for size, n in zip(sizes, _parts(sizes, mesh, spec), strict=True))


def shard_sizes(sizes: Sequence[int], mesh: Any, spec: Any) -> tuple[int, ...]:
    parts = _parts(sizes, mesh, spec)
    if any(size % n for size, n in zip(sizes, parts, strict=True)):
        raise SpecError(f"the partition spec {spec} cannot split {list(sizes)} into {parts} parts")
    return tuple(size // n for size, n in zip(sizes, parts, strict=True))


# For each default group, its subgroups by their ranks.
_groups: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


class Ranks:
    """This rank's place in a mesh. Unless that is from get_pallas_mesh, it is of all the ranks."""

    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh
        sizes = tuple(mesh.shape.values())
        devices = list(mesh.devices.flat) if isinstance(mesh, Mesh) else []
        have = dist.get_world_size() if dist.is_initialized() else 1
        is_ours = bool(devices) and isinstance(devices[0], Rank)
        if not is_ours and math.prod(sizes) != have:
            raise RuntimeError(
                f"the mesh has {math.prod(sizes)} devices, but the job has {have} ranks. Start a "
                "rank for each, and make the mesh with torch.tpu.pallas.get_pallas_mesh"
            )
        ranks = [each.id for each in devices] if is_ours else list(range(have))
        self._ranks = numpy.array(ranks).reshape(sizes)
        place = numpy.unravel_index(ranks.index(dist.get_rank()), sizes)
        self.place = dict(zip(mesh.shape, map(int, place), strict=True))

    def group(self, axis: str) -> Any:
        line = tuple(slice(None) if name == axis else at for name, at in self.place.items())
        ranks = tuple(self._ranks[line].tolist())
        known = _groups.setdefault(dist.group.WORLD, {})
        if ranks == tuple(range(dist.get_world_size())):
            return dist.group.WORLD
        if ranks not in known:
            known[ranks] = dist.new_group(list(ranks), use_local_synchronization=True)
        return known[ranks]

    def gather(self, x: torch.Tensor, dim: int, axes: Sequence[str]) -> torch.Tensor:
        for axis in reversed(axes):
            x = exchanges.all_gather_dim(x, dim, self.group(axis))
        return x

    def own_part(self, x: torch.Tensor, dim: int, axes: Sequence[str]) -> torch.Tensor:
        for axis in axes:
            x = x.unflatten(dim, (self.mesh.shape[axis], -1)).select(dim, self.place[axis])
        return x

    def as_sharded(self, shard: Shard, spec: Spec) -> torch.Tensor:
        x = shard.tensor
        now, wanted = ((*each, *[()] * (x.dim() - len(each))) for each in (shard.spec, spec))
        changed = [dim for dim in range(x.dim()) if now[dim] != wanted[dim]]
        for dim in changed:
            x = self.gather(x, dim, now[dim])
        for dim in changed:
            x = self.own_part(x, dim, wanted[dim])
        return x
