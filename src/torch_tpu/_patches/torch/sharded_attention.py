"""The device's fused attention on DTensors, for which PyTorch has no rule."""

import functools
import math
from typing import Any

import torch

_FORWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default
_BACKWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward.default
_BATCH, _HEADS, _TOKENS = range(3)


def _placements(query: Any, key: Any, kept: tuple[int, ...]) -> list[Any]:
    """Those of the query, as far as each rank can then attend by itself."""
    from torch.distributed.tensor import Replicate

    mesh = query.device_mesh
    parts = math.prod(mesh.size(i) for i, x in enumerate(query.placements) if x.is_shard(_HEADS))
    keeps_groups = query.size(_HEADS) == key.size(_HEADS) or key.size(_HEADS) % parts == 0
    axes = [axis for axis in kept if axis != _HEADS or keeps_groups]
    return [x if getattr(x, "dim", None) in axes else Replicate() for x in query.placements]


def _in_a_ring(ring: Any, op: Any, group: Any, given: dict[str, Any]) -> Any:
    # PyTorch's ring keeps the random state of its last turn alone.
    if given.get("attn_bias") is not None or given.get("dropout_p"):
        raise NotImplementedError('context parallelism on "tpu" takes no mask and no dropout')
    if op is _FORWARD:
        return ring._templated_ring_attention(group, _TOKENS, op, **given)
    return ring._templated_ring_attention_backward(
        group, _TOKENS, op, grad_out_name="grad_out", **given
    )


def _handle(op: Any, arguments: Any, named: Any, ring: Any = None) -> Any:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    given = dict(zip((x.name for x in op._schema.arguments), arguments, strict=False)) | named
    query, key, value, mask = map(given.get, ("query", "key", "value", "attn_bias"))
    if not all(x is None or isinstance(x, DTensor) for x in (query, key, value, mask)):
        raise RuntimeError(
            "scaled_dot_product_attention got mixed torch.Tensor and DTensor: the query, the key, "
            "the value and the mask must all be DTensors"
        )
    mesh = query.device_mesh
    places = _placements(query, key, (_BATCH, _HEADS, _TOKENS) if ring else (_BATCH, _HEADS))

    def of_mask(shared: Any) -> list[Any]:
        return [shared if x.is_shard() and mask.size(x.dim) == 1 else x for x in places]

    def local(name: str, x: Any) -> Any:
        if not isinstance(x, DTensor):
            return x
        x = x.redistribute(mesh, of_mask(Replicate()) if name == "attn_bias" else places)
        return x._local_tensor

    def whole(x: Any, shape: Any, placements: list[Any] = places) -> Any:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(x.contiguous(), mesh, placements, shape=shape, stride=strides)

    given = {name: local(name, x) for name, x in given.items()}
    rings = [mesh.get_group(i) for i, x in enumerate(places) if x.is_shard(_TOKENS)]
    if len(rings) > 1:
        raise NotImplementedError("context parallelism takes one dimension of a mesh")
    results = _in_a_ring(ring, op, rings[0], given) if rings else op(**given)
    if op is _FORWARD:
        rows = query.shape[:3]
        return whole(results[0], rows + value.shape[3:]), whole(results[1], rows), *results[2:]
    mask_grad = None
    if mask is not None and given["grad_input_mask"][3]:
        mask_grad = whole(results[3], mask.shape, of_mask(Partial()))
    inputs = zip(results, (query, key, value), strict=False)
    return *(whole(grad, x.shape) for grad, x in inputs), mask_grad


def shard_attention(module: Any) -> None:
    handlers = module.DTensor._op_dispatcher._custom_op_handlers
    handlers.update(dict.fromkeys((_FORWARD, _BACKWARD), _handle))


def attend_in_a_ring(module: Any) -> None:
    module.custom_ops.update(
        dict.fromkeys((_FORWARD, _BACKWARD), functools.partial(_handle, ring=module))
    )
