"""torchvision and timm, with random weights. `make test-newest` runs this."""

import pytest
import timm
import torch
import torchvision
from support import compare, counting
from torchvision import ops

pytestmark = pytest.mark.usefixtures("unverified")


def step(device, model, x):
    output = model(x)
    output = output["out"] if isinstance(output, dict) else output
    return output, torch.autograd.grad(output.square().mean(), next(model.parameters()))


@pytest.mark.parametrize(
    "name",
    ["resnet18", "mobilenet_v3_small", "convnext_tiny", "swin_t", "lraspp_mobilenet_v3_large"],
)
def test_torchvisions_models(name):
    options = {"weights_backbone": None} if "lraspp" in name else {}
    model = torchvision.models.get_model(name, **options).eval()
    compare(step, model, torch.randn(2, 3, 64, 64), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["test_vit", "test_efficientnet", "test_byobnet", "test_nfnet", "test_mambaout"]
)
def test_timms_models(name):
    model = timm.create_model(name).eval()
    x = torch.randn(2, *model.pretrained_cfg["input_size"])
    compare(step, model, x, rtol=1e-3, atol=1e-4)


def boxes(count, side=20):
    low = torch.rand(count, 2) * side - 2
    return torch.cat([low, low + torch.rand(count, 2) * side], 1)


def regions(count):
    return torch.cat([torch.randint(2, (count, 1)), boxes(count)], 1)


@pytest.mark.parametrize("count", [0, 1, 300])
def test_suppression(count):
    def program(_, boxes, scores, kinds):
        return ops.nms(boxes, scores, 0.4), ops.batched_nms(boxes, scores, kinds, 0.2)

    compare(program, boxes(count), torch.rand(count), torch.randint(3, (count,)))


def with_gradient(op):
    def program(_, x, *others):
        y = op(x.requires_grad_(), *others)
        return y, torch.autograd.grad(y.square().sum(), x)

    return program


@pytest.mark.parametrize("count", [0, 9])
@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True)])
def test_roi_align(count, ratio, aligned):
    program = with_gradient(lambda x, rois: ops.roi_align(x, rois, (3, 2), 0.5, ratio, aligned))
    compare(program, torch.randn(2, 4, 10, 12), regions(count))


ON_THE_HOST = {
    "roi_pool": lambda x, rois: ops.roi_pool(x, rois, 2, 0.5),
    "ps_roi_pool": lambda x, rois: ops.ps_roi_pool(x, rois, 2, 0.5),
    "ps_roi_align": lambda x, rois: ops.ps_roi_align(x, rois, 2, 0.5),
    "deform_conv2d": lambda x, _: ops.deform_conv2d(x, x[:, :2].sin(), x[..., :1, :1].detach()),
}


@pytest.mark.filterwarnings("ignore:.*so it runs on the CPU")
@pytest.mark.parametrize("name", ON_THE_HOST)
def test_the_other_ops_fall_back_and_are_counted(name, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_FALLBACK", "warn")
    with counting() as grown:
        compare(with_gradient(ON_THE_HOST[name]), torch.randn(2, 4, 10, 12), regions(5), atol=1e-4)
    assert grown["cpu_fallbacks"] == 2


def test_a_detector_finds_the_same_boxes():
    from torchvision.models import detection

    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU())
    backbone.out_channels = 8
    model = detection.MaskRCNN(
        backbone,
        num_classes=3,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16, 32),), ((0.5, 1.0),)),
        rpn_post_nms_top_n_test=20,
        box_detections_per_img=5,
        box_batch_size_per_image=8,
    )
    # In float64, so that no near tie between scores is broken another way.
    model, image = model.double(), torch.rand(3, 64, 64).double()
    [found] = compare(lambda _, model, image: model.eval()([image]), model, image)
    assert len(found["boxes"]) == 5

    target = {
        "boxes": torch.tensor([[8.0, 8, 40, 48]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 64, 64, dtype=torch.uint8),
    }
    model = model.to("tpu", torch.float32)
    losses = model([image.to("tpu", torch.float32)], [{k: x.to("tpu") for k, x in target.items()}])
    sum(losses.values()).backward()
    assert len(losses) == 5 and 0 < backbone[0].weight.grad.abs().sum().item() < torch.inf
