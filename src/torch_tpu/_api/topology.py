"""Arranges the ranks of a job so that neighbours in a mesh are neighbours in the slice."""

import dataclasses
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from torch_tpu import _C


@dataclasses.dataclass(frozen=True)
class Rank:
    """A rank's device, with what JAX asks of one."""

    id: int
    device_kind: str
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0
    platform: str = "tpu"
    num_cores: int = 1
    process_index: int = 0


def arrange(ranks: Sequence[Rank], shape: Sequence[int], **options: bool) -> torch.Tensor:
    if not all(rank.coords for rank in ranks):
        return torch.arange(len(ranks), device="cpu").view(*shape)
    try:
        from jax.experimental import mesh_utils
    except ImportError as error:
        error.add_note("topology_aware_mesh needs JAX; run: pip install 'open-torch-tpu[pallas]'")
        raise
    mesh = mesh_utils.create_device_mesh(shape, ranks, **options)
    return torch.tensor([rank.id for rank in mesh.flat], device="cpu").view(*shape)


def topology_aware_mesh(
    mesh_shape: Sequence[int],
    *,
    dcn_mesh_shape: Sequence[int] | None = None,
    allow_split_physical_axes: bool = False,
    contiguous_submeshes: bool = False,
) -> torch.Tensor:
    """The ranks for a `DeviceMesh`, whose last axis should carry the most traffic.

    Every rank must call this. Where devices have no coordinates, the ranks are in their order.
    """
    if not dist.is_initialized():
        raise RuntimeError("topology_aware_mesh needs torch.distributed.init_process_group first")
    size = dist.get_world_size()
    if min(mesh_shape, default=0) < 1 or math.prod(mesh_shape) != size:
        raise ValueError(
            f"topology_aware_mesh expected sizes that multiply to the {size} ranks, but got "
            f"{tuple(mesh_shape)}"
        )
    if math.prod(dcn_mesh_shape or ()) != 1:
        raise NotImplementedError(
            f"dcn_mesh_shape is {dcn_mesh_shape}, but a job runs on one slice. Use a larger slice"
        )
    told = _C.device_attributes(-1)
    coords, [core] = tuple(told.get("coords", ())), told.get("core_on_chip", [0])
    ranks = [Rank(dist.get_rank(), _C.device_kind(-1), coords, core)] * size
    dist.all_gather_object(ranks, ranks[0])
    return arrange(
        ranks,
        mesh_shape,
        allow_split_physical_axes=allow_split_physical_axes,
        contiguous_submeshes=contiguous_submeshes,
    )
