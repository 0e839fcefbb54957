"""Trains real models on sizes that are drawn afresh at each step, from a range of two to one.

    python benchmarks/sizes.py [MODEL ...] [--steps 60] [--double]

For each it prints the programs compiled in each half of the steps, the largest error of the loss
and of the gradient against the CPU's, and the bytes that were read back unasked.
"""

import argparse
import copy
import os
import random
import time
from collections.abc import Callable
from typing import Any

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["TORCH_TPU_CACHE_DIR"] = "off"

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import nn

tpu = torch.get_device_module("tpu")
Size = Callable[[int], int]
Batch = dict[str, torch.Tensor]
Workload = tuple[nn.Module, Callable[[Size], Batch], Callable[[nn.Module, Batch], torch.Tensor]]


def resnet() -> Workload:
    def draw(size: Size) -> Batch:
        return {
            "pixel_values": torch.randn(2, 3, size(96), size(96)),
            "labels": torch.randint(1000, (2,)),
        }

    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return model.train(), draw, lambda model, batch: model(**batch).loss


def detr() -> Workload:
    def draw(size: Size) -> Batch:
        height, width = size(128), size(128)
        mask = torch.ones(1, height, width, dtype=torch.long)
        boxes = torch.rand(random.randint(2, 9), 4) / 4 + 0.25
        labels = torch.randint(91, (len(boxes),))
        pixels = torch.randn(1, 3, height, width)
        return {"pixels": pixels, "mask": mask, "boxes": boxes, "labels": labels}

    def loss(model: nn.Module, batch: Batch) -> Any:
        targets = [{"class_labels": batch["labels"], "boxes": batch["boxes"]}]
        return model(batch["pixels"], batch["mask"], labels=targets).loss

    # The published weights name a backbone of timm's. This is the same ResNet-50, with random ones.
    backbone = transformers.AutoConfig.for_model("resnet", out_features=["stage4"])
    config: Any = transformers.AutoConfig.for_model("detr", backbone_config=backbone, num_labels=91)
    model = transformers.DetrForObjectDetection(config)
    for name, parameter in model.named_buffers():
        if name.endswith("layer.2.normalization.weight"):
            parameter.fill_(0.2)  # Or the frozen norms let the features grow with every block.
    return model.eval(), draw, loss


def wav2vec2() -> Workload:
    def draw(size: Size) -> Batch:
        return {
            "input_values": torch.randn(1, size(12_000)),
            "labels": torch.randint(1, 32, (1, size(6))),
        }

    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return model.eval(), draw, lambda model, batch: model(**batch).loss


def unet() -> Workload:
    def draw(size: Size) -> Batch:
        return {"x": torch.randn(1, 4, size(24), size(24)), "text": torch.randn(1, 7, 32)}

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        return F.mse_loss(model(batch["x"], 500, batch["text"]).sample, batch["x"])

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64, 64),
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    )
    return model, draw, loss


def vae() -> Workload:
    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        return F.mse_loss(model(batch["x"]).sample, batch["x"])

    model = diffusers.AutoencoderKL(
        block_out_channels=(32, 32, 64),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
    )
    return model, lambda size: {"x": torch.randn(1, 3, 4 * size(10), 4 * size(10))}, loss


class VolumeUNet(nn.Module):
    """Çiçek and others, "3D U-Net" (2016), with padded convolutions and fewer channels."""

    def __init__(self, widths: tuple[int, ...] = (4, 8, 16)) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            convolution = nn.Conv3d(inputs, outputs, 3, padding=1, bias=False)
            return nn.Sequential(convolution, nn.InstanceNorm3d(outputs, affine=True), nn.SiLU())

        pairs = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.down = nn.ModuleList(map(block, (1, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose3d(wide, thin, 2, 2) for wide, thin in pairs)
        self.up = nn.ModuleList(block(2 * thin, thin) for _, thin in pairs)
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: torch.Tensor) -> Any:
        skips: list[torch.Tensor] = []
        for block in self.down:
            x = block(F.max_pool3d(x, 2) if skips else x)
            skips.append(x)
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, grow(x, output_size=skip.shape[2:])], 1))
        return self.head(x)


def unet3d() -> Workload:
    def draw(size: Size) -> Batch:
        sizes = [size(16) for _ in range(3)]
        return {"x": torch.randn(1, 1, *sizes), "labels": torch.randint(3, (1, *sizes))}

    return VolumeUNet(), draw, lambda net, batch: F.cross_entropy(net(batch["x"]), batch["labels"])


WORKLOADS = {each.__name__: each for each in (resnet, detr, wav2vec2, unet, vae, unet3d)}


def measure(name: str, steps: int, dtype: torch.dtype) -> str:
    torch.manual_seed(0)
    random.seed(0)
    reference, draw, loss_of = WORKLOADS[name]()
    model = copy.deepcopy(reference.to(dtype)).to("tpu")
    compiles, read, errors, start = [], 0, [], time.perf_counter()
    for _ in range(steps):
        batch = draw(lambda least: random.randint(least, 2 * least))
        batch = {key: x.to(dtype) if x.is_floating_point() else x for key, x in batch.items()}
        expected = loss_of(reference, batch)
        expected.backward()
        before = tpu.metrics()
        loss = loss_of(model, {key: x.to("tpu") for key, x in batch.items()})
        loss.backward()
        after = tpu.metrics()
        compiles.append(after["compilations"] - before["compilations"])
        read = after["bytes_to_host"] - before["bytes_to_host"]
        ours, theirs = (
            torch.cat([p.grad.cpu().flatten() for p in net.parameters() if p.grad is not None])
            for net in (model, reference)
        )
        errors.append(
            (abs(loss.item() / expected.item() - 1), (ours - theirs).norm() / theirs.norm())
        )
        model.zero_grad()
        reference.zero_grad()
    return (
        f"{name}: {sum(compiles[: steps // 2])} + {sum(compiles[steps // 2 :])} compiles "
        f"({''.join(map(str, compiles))}); error of the loss {max(x for x, _ in errors):.0e}, "
        f"of the gradient {max(x for _, x in errors):.0e} (exact: {errors[0][1]:.0e}); "
        f"{read} bytes read in the last step; {time.perf_counter() - start:.0f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--double", action="store_true", help="tells rounding from a fault")
    arguments = parser.parse_args()
    for model_name in arguments.models or WORKLOADS:
        precision = torch.double if arguments.double else torch.float
        print(measure(model_name, arguments.steps, precision), flush=True)
