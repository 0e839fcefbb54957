"""Kernels for the two ops of torchvision that its detection models call."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_tpu import _C


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    if boxes.dim() != 2 or boxes.shape[1] != 4 or scores.shape != boxes.shape[:1]:
        raise RuntimeError(
            f"nms expected boxes of [n, 4] and scores of [n], but got {list(boxes.shape)} and "
            f"{list(scores.shape)}"
        )
    order = scores.argsort(descending=True, stable=True)
    if len(order) == 0:
        return order
    x0, y0, x1, y1 = _wide(boxes)[order].unbind(1)

    def shared(low: Tensor, high: Tensor) -> Tensor:
        return (high[:, None].minimum(high) - low[:, None].maximum(low)).clamp(min=0)

    area, both = (x1 - x0) * (y1 - y0), shared(x0, x1) * shared(y0, y1)
    suppresses = (both / (area[:, None] + area - both) > iou_threshold).triu(1)

    # A box stays unless a better one that stays suppresses it. Each turn settles the next link of
    # every such chain, so few are needed.
    def turn(state: list[Tensor]) -> list[Tensor]:
        _, stays, suppresses = state
        return [stays, ~(suppresses & stays[:, None]).any(0)]

    every = torch.ones_like(order, dtype=torch.bool)
    _, stays = _C.record_while_loop(
        lambda state: [(state[0] != state[1]).any()], turn, [~every, every], [suppresses]
    )
    return order[stays]


def _taps(
    rois: Tensor, scale: float, bins: tuple[int, int], sizes: Any, ratio: int, aligned: bool
) -> Iterator[tuple[tuple[Tensor, ...], Tensor]]:
    """For each row of samples: the image, row and column of the pixels that it reads, and their
    weights, all as [regions, rows of bins, columns of bins, 2, taps of a row, 1]."""
    corners = _wide(rois[:, 1:]) * scale - (0.5 if aligned else 0)
    axes = []
    for axis, count, size in zip((1, 0), bins, sizes, strict=True):
        start, extent = corners[:, axis, None, None], corners[:, axis + 2] - corners[:, axis]
        width = (extent if aligned else extent.clamp(min=1))[:, None, None] / count
        samples = torch.full_like(width, ratio) if ratio > 0 else width.ceil()
        most = ratio if ratio > 0 else int(samples.nan_to_num(0).max().clamp(min=1))
        sample, place = (torch.arange(n, device=rois.device) for n in (most, count))
        at = start + place[:, None] * width + (sample + 0.5) * width / samples.clamp(min=1)
        share = ((at >= -1) & (at <= size) & (sample < samples)) / samples.clamp(min=1)
        at = at.nan_to_num(0).clamp(0, size - 1)
        pixels = torch.stack([at.long(), (at.long() + 1).clamp(max=size - 1)], 3)
        axes.append((pixels, torch.stack([1 - at.frac(), at.frac()], 3) * share[..., None]))
    (rows, row_weights), (columns, column_weights) = axes
    columns, column_weights = (x.flatten(2)[:, None, :, None] for x in (columns, column_weights))
    image = rois[:, 0].long().view(-1, 1, 1, 1, 1)
    for row, weight in zip(rows.unbind(2), row_weights.unbind(2), strict=True):
        weights = weight[:, :, None, :, None] * column_weights
        yield (image, row[:, :, None, :, None], columns), weights[..., None]


def roi_align(
    x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, ratio: int, aligned: bool
) -> Tensor:
    total = _wide(x.new_zeros(len(rois), rows, columns, x.shape[1]))
    pixels = x.permute(0, 2, 3, 1)
    if total.numel() > 0:
        for where, weights in _taps(rois, scale, (rows, columns), x.shape[2:], ratio, aligned):
            total = total + (pixels[where] * weights).sum((3, 4))
    return total.permute(0, 3, 1, 2).contiguous().to(x.dtype)


def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    scale: float,
    rows: int,
    columns: int,
    images: int,
    channels: int,
    height: int,
    width: int,
    ratio: int,
    aligned: bool,
) -> Tensor:
    total = _wide(grad.new_zeros(images, height, width, channels))
    bins = _wide(grad).permute(0, 2, 3, 1)[:, :, :, None, None]
    if grad.numel() > 0:
        for where, weights in _taps(rois, scale, (rows, columns), (height, width), ratio, aligned):
            total.index_put_(where, (bins * weights).to(total.dtype), accumulate=True)
    return total.permute(0, 3, 1, 2).contiguous().to(grad.dtype)


def add_kernels(_: Any) -> None:
    kernels = {"nms": nms, "roi_align": roi_align, "_roi_align_backward": roi_align_backward}
    for name, kernel in kernels.items():
        torch.library.register_kernel(f"torchvision::{name}", "tpu", kernel)  # type: ignore[arg-type]
