"""Lowerings against the CPU, on the samples of PyTorch's operator database.

`make test` runs every entry in one dtype and a fixed slice of the other checks; `make test-slow`
runs the rest.
"""

import pathlib
import zlib

import op_samples
import pytest
import torch

NATIVE = pathlib.Path(__file__).with_name("native_ops.txt").read_text().partition("\n")[2].split()

# Their derivatives call an op that has no lowering.
NO_NATIVE_GRADIENT = {
    "combinations",
    "masked_select",
    "nn.functional.group_norm",
    "sgn",
    "unfold",
    "unfold_copy",
}

# Entries whose derivatives have lowerings of their own, which `make test` must therefore run.
OWN_GRADIENT = {
    *("softmax", "log_softmax", "sigmoid", "tanh", "native_layer_norm", "native_batch_norm"),
    *(
        f"nn.functional.{name}"
        for name in [
            "gelu",
            "silu",
            "relu",
            "leaky_relu",
            "softplus",
            "logsigmoid",
            "embedding",
            "nll_loss",
            "mse_loss",
        ]
    ),
}

# These miss PyTorch's default tolerance, and are held to the CPU's own error instead: both are
# measured against float64.
CANCELLATION = "terms cancel in a sum, whose order differs from the CPU's"
STEEP = "the derivative magnifies the last bit of the forward result"
ROUNDS_TWICE = "the CPU's kernel and ours round to bfloat16 at different steps"
BY_ERROR = {
    ("matmul", torch.float32): CANCELLATION,
    ("__rmatmul__", torch.float32): CANCELLATION,
    ("cov", torch.float32): CANCELLATION,
    ("native_layer_norm", torch.float32): CANCELLATION,
    ("nn.functional.layer_norm", torch.float32): CANCELLATION,
    ("pow", torch.float32): STEEP,
    ("erfinv", torch.float32): STEEP,
    ("addr", torch.bfloat16): ROUNDS_TWICE,
    ("log_softmax", torch.bfloat16): ROUNDS_TWICE,
    ("native_group_norm", torch.bfloat16): ROUNDS_TWICE,
    ("nn.functional.group_norm", torch.bfloat16): ROUNDS_TWICE,
    ("nn.functional.instance_norm", torch.bfloat16): ROUNDS_TWICE,
    ("nn.functional.batch_norm", torch.bfloat16): ROUNDS_TWICE,
}

# Checks for which the CPU is not the reference.
WIDE_STATISTICS = "the saved statistics are float32, as on CUDA"
TIES = "the order of equal elements is unspecified"
NOT_COMPARED = {
    ("native_layer_norm", "forward", torch.bfloat16): WIDE_STATISTICS,
    ("native_batch_norm", "forward", torch.bfloat16): WIDE_STATISTICS,
    ("topk", "forward", torch.bfloat16): TIES,
    ("topk", "forward", torch.int64): TIES,
    ("topk", "forward", torch.bool): TIES,
    ("nn.functional.gelu", "into_out", torch.float32): "the CPU ignores the strides of out=",
    ("equal", "into_out", torch.float32): "it has no out=, whatever the database says",
    ("nonzero", "into_out", torch.float32): "as_tuple=True excludes out=",
    ("narrow_copy", "into_out", torch.float32): "its out= form has no lowering",
}


def checks_of(entry):
    dtypes = [torch.float32, torch.int64, torch.bfloat16, torch.bool]
    supported = [dtype for dtype in dtypes if dtype in entry.supported_dtypes("cpu")]
    yield from (("forward", dtype) for dtype in supported)
    if entry.supports_autograd and entry.full_name not in NO_NATIVE_GRADIENT:
        yield "backward", torch.float32
    if entry.inplace_variant:
        yield "in_place", supported[0]
    if entry.supports_out:
        yield "into_out", supported[0]


def cases():
    for name in NATIVE:
        for number, (form, dtype) in enumerate(checks_of(op_samples.ENTRIES[name])):
            label = f"{name}-{form}-{str(dtype).removeprefix('torch.')}"
            quick = number == 0 or zlib.crc32(label.encode()) % 8 == 0
            quick |= form == "backward" and name in OWN_GRADIENT
            marks = [] if quick else [pytest.mark.slow]
            if reason := NOT_COMPARED.get((name, form, dtype)):
                marks.append(pytest.mark.skip(reason=reason))
            yield pytest.param(name, form, dtype, id=label, marks=marks)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name, form, dtype", cases())
def test_matches_the_cpu(name, form, dtype):
    entry = op_samples.ENTRIES[name]
    samples = op_samples.samples_of(entry, dtype, limit=8, requires_grad=form == "backward")
    by_error = (name, dtype) in BY_ERROR
    check = op_samples.compare_errors if by_error else op_samples.compare
    check(entry, samples, getattr(op_samples, form))
