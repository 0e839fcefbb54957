"""`torch.tpu.ops`: ops that TPUs do well and PyTorch has no name for."""

import math

import torch

from torch_tpu._api import pooling, refusals
from torch_tpu._api.attention import attend
from torch_tpu._api.barrier import optimization_barrier
from torch_tpu._api.exchanges import (
    all_gather_dim,
    ragged_all_to_all,
    recv,
    reduce_scatter_dim,
    send,
)
from torch_tpu._api.jagged import align_jagged_to_multiple, strip_jagged_padding
from torch_tpu._api.paged_attention import paged_attention

__all__ = [
    "align_jagged_to_multiple",
    "all_gather_dim",
    "max_pool1d",
    "max_pool1d_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "max_pool3d_backward",
    "optimization_barrier",
    "paged_attention",
    "ragged_all_to_all",
    "ragged_dot",
    "ragged_dot_weight_grad",
    "recv",
    "reduce_scatter_dim",
    "send",
    "splash_sdpa",
    "strip_jagged_padding",
]

max_pool1d, max_pool2d, max_pool3d = map(pooling.forward, (1, 2, 3))
max_pool1d_backward, max_pool2d_backward, max_pool3d_backward = map(pooling.backward, (1, 2, 3))

for _name in (
    "sparse_dense_matmul",
    "sparse_dense_matmul_activation_unstack",
    "sparse_dense_matmul_grad_with_adagrad",
    "sparse_dense_matmul_grad_with_adam",
    "sparse_dense_matmul_grad_with_sgd",
    "sparse_dense_matmul_gradient_stack",
    "sparse_gather",
    "sparse_gather_backward",
    "sparse_iota",
    "sparse_map_row",
):
    globals()[_name] = refusals.refused(f"ops.{_name}", refusals.SPARSE_CORE)

# Google's backend tunes its kernel with these.
_TUNING = frozenset(
    ["block_q", "block_kv", "block_dkv", "block_kv_compute", "block_q_dkv", "block_kv_dkv",
     "block_kv_dkv_compute", "block_q_dq", "block_kv_dq", "use_fused_bwd_kernel", "use_vmap_bwd",
     "q_layout", "k_layout", "v_layout"]
)  # fmt: skip


def _ends(op: str, group_sizes: torch.Tensor) -> torch.Tensor:
    if group_sizes.dim() != 1 or group_sizes.is_floating_point():
        raise ValueError(
            f"{op} expected group_sizes to be a vector of integers, but got {group_sizes.dtype} "
            f"of sizes {list(group_sizes.shape)}"
        )
    return group_sizes.cumsum(0, dtype=torch.int32)


def ragged_dot(
    lhs: torch.Tensor,
    rhs: torch.Tensor,
    group_sizes: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multiplies each run of rows of `lhs`, [m, k], by its matrix in `rhs`, [g, k, n].

    Rows after the last group give zeros.
    """
    if lhs.dim() != 2 or rhs.dim() != 3:
        raise ValueError(
            f"ragged_dot expected [m, k] and [g, k, n], but got {list(lhs.shape)} and "
            f"{list(rhs.shape)}"
        )
    result = torch._grouped_mm(lhs, rhs, _ends("ragged_dot", group_sizes))
    return result if out is None else out.resize_(result.shape).copy_(result)


def ragged_dot_weight_grad(
    lhs: torch.Tensor, grad_output: torch.Tensor, group_sizes: torch.Tensor
) -> torch.Tensor:
    """The gradient of `ragged_dot` for its `rhs`: [m, k] and [m, n] give [g, k, n]."""
    if lhs.dim() != 2 or grad_output.dim() != 2:
        raise ValueError(
            f"ragged_dot_weight_grad expected [m, k] and [m, n], but got {list(lhs.shape)} and "
            f"{list(grad_output.shape)}"
        )
    return torch._grouped_mm(lhs.t(), grad_output, _ends("ragged_dot_weight_grad", group_sizes))


def splash_sdpa(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    local_window_size: int | tuple[int, int] | None = None,
    enable_gqa: bool = False,
    segment_ids: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None = None,
    **tuning: object,
) -> torch.Tensor:
    """Attention over [batch, heads, length, features] whose pattern needs no dense mask.

    With a `local_window_size` of (behind, ahead), or one number for both, query i sees the keys
    from i - behind to i + ahead. With `segment_ids` of [batch, length], or a pair of them for the
    queries and the keys, it sees only the keys of its own segment.
    """
    for name in tuning:
        if name not in _TUNING:
            raise TypeError(f"splash_sdpa() got an unexpected keyword argument '{name}'")
    shapes = [list(x.shape) for x in (q, k, v)]
    if any(len(shape) != 4 for shape in shapes) or (q.shape[1] != k.shape[1] and not enable_gqa):
        raise ValueError(
            "splash_sdpa expected [batch, heads, length, features], with equally many heads unless "
            f"enable_gqa is set, but got {shapes}"
        )
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(
            f"splash_sdpa expected one dtype, but got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    window = local_window_size
    behind, ahead = window if isinstance(window, (tuple, list)) else (window, window)
    if min(behind or 0, ahead or 0) < 0:
        raise ValueError(f"splash_sdpa expected a window that is not negative, but got {window}")
    segments = segment_ids if isinstance(segment_ids, (tuple, list)) else (segment_ids, segment_ids)
    factor = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    output: torch.Tensor
    output, _ = attend(q, k, v, *segments, factor, behind, 0 if is_causal else ahead)
    return output
