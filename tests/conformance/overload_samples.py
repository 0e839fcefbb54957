"""What overloads.py cannot find out for itself."""

import functools
import operator

import torch
import torch.nn.functional as F
from torch import nn

NOT_FOR_THIS_DEVICE = "|".join([
    # Other layouts, and named tensors.
    r"sparse|nested|jagged|^_convert_indices|^q_|^quantize|^_empty_.*quantized|^_make_per_",
    r"[nN]ames?(_out|List)?$",
    # The libraries of other backends, which trust their arguments.
    r"mkldnn|cudnn|miopen|fbgemm|nnpack|mps|_cufft|^_wrapped_|^_dyn_quant|slow_conv|^_sobol",
    r"^_saturate_weight|^choose_qparams|^_thnn_differentiable",
    # PyTorch's own tests and plumbing.
    r"^_test_|^_foobar|_print|pin_memory|^_backward|^sym_|^from_file|_dual|_fw_primal|_batch_dim",
    r"^_pack_padded_sequence\.out|^record_stream|^get_device|^range\.out_$",
])  # fmt: skip
# Only their sizes are compared. The CPU leaves the values open, or chooses among right ones; or it
# approximates, and test_rare_ops_and_sizes.py has the exact values.
UNSPECIFIED = r"^_make_dep_token|empty|^_?resize|^svd|_dirichlet_grad|_standard_gamma_grad"
# Their other results are notes for the derivative, which each backend keeps in its own way.
FIRST_RESULT_ONLY = r"^_?embedding_bag(_forward_only)?($|\.)|^log_sigmoid_forward|^_ctc_loss($|\.)"
# On the CPU this form leaves its observer as it was.
FIRST_RESULT_ONLY += r"|_fq_helper\.out"
# Their arguments hold such notes, so they are taken from the device, and only the forms compared.
TAKES_NOTES = r"^_ctc_loss_backward|^_embedding_bag.*backward"
GIVES_HOST_TENSORS = r"^_shape_as_tensor|^_dim_arange|^_to_cpu|^_pack_padded|^_pad_packed"


def stays_on_host(name, argument):
    if argument == "lengths":
        return "segment_reduce" not in name
    return argument in ("batch_sizes", "scalars", "tensor_indices_or_sections", "high")


def programs(device):
    """Their calls of ATen become samples, as those of the op database do."""
    torch.manual_seed(0)

    def rand(*shape):
        return torch.rand(shape).to(device).requires_grad_()

    def whole(*values, dtype=torch.int64):
        return torch.tensor(values, dtype=dtype, device=device)

    lengths, labels = torch.tensor([3, 2]), whole([1, 2], [2, 1])
    pack = nn.utils.rnn.pack_padded_sequence
    for given in (lengths, lengths.tolist()):
        sizes = given - 1 if given is lengths else [2, 1]
        yield lambda a=given, b=sizes: F.ctc_loss(rand(3, 2, 4).log_softmax(2), labels, a, b)
    for make in (nn.LSTM, nn.GRU, nn.RNN, functools.partial(nn.RNN, nonlinearity="relu")):
        layer = make(3, 4).to(device)
        yield lambda layer=layer: layer(rand(3, 2, 3))
        yield lambda layer=layer: nn.utils.rnn.pad_packed_sequence(
            layer(pack(rand(3, 2, 3), lengths))[0]
        )
    for make in (nn.LSTMCell, nn.GRUCell):
        yield lambda cell=make(3, 4).to(device): cell(rand(2, 3))  # noqa: B008
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to(device).eval()
    yield lambda: encoder(rand(2, 3, 8))
    yield lambda: encoder.self_attn(*[rand(2, 3, 8)] * 3)
    yield lambda: F.scaled_dot_product_attention(*(rand(1, 2, 3, 4) for _ in "qkv"))
    yield lambda: F.conv2d(rand(1, 2, 4, 4), rand(3, 2, 3, 3), rand(3))
    for table in (rand(4, 3), rand(4, 3).detach()):
        yield lambda table=table: F.embedding_bag(labels, table)
    for mode in ("nearest", "nearest-exact"):
        yield lambda mode=mode: F.interpolate(rand(1, 2, 2, 3, 2), scale_factor=1.5, mode=mode)
    for mode in ("bicubic", "lanczos"):
        yield lambda mode=mode: F.interpolate(rand(1, 2, 6, 5), (3, 4), mode=mode, antialias=True)
    for mode in ("reflect", "replicate"):
        yield lambda mode=mode: F.pad(rand(1, 2, 3, 3, 3), [1, 2] * 3, mode)
    yield lambda: F.grid_sample(rand(1, 2, 3, 3, 3), rand(1, 2, 2, 2, 3), align_corners=True)
    yield lambda: F.affine_grid(rand(1, 2, 3), [1, 2, 3, 3], align_corners=True)
    yield lambda: F.multi_margin_loss(rand(2, 4), labels[0])
    yield lambda: F.multilabel_margin_loss(rand(2, 3), whole([1, -1, 0], [2, 0, -1]))
    yield lambda: torch._weight_norm(rand(4, 3), rand(4, 1), 0)
    yield lambda: torch.conv_tbc(rand(5, 2, 3), rand(2, 3, 4), rand(4), 1)
    yield lambda: rand(3, 3).trace()
    yield lambda: torch.histogram(rand(20).detach(), torch.linspace(0, 1, 5, device=device))
    yield lambda: rand(3, 3).detach().scatter(0, labels, rand(2, 2).detach(), reduce="add")
    yield lambda: rand(3, 3).detach().scatter(0, labels, 2, reduce="multiply")

    scales, zeros = rand(3) / 9 + 0.01, whole(0, 1, 2, dtype=torch.int32)
    yield lambda: torch.fake_quantize_per_channel_affine(rand(2, 3), scales, zeros, 1, 0, 15)
    yield lambda: torch.fake_quantize_per_tensor_affine(rand(2, 3), scales[0], zeros[1], 0, 15)
    learned = torch._fake_quantize_learnable_per_channel_affine
    yield lambda: learned(rand(2, 3), scales.detach().requires_grad_(), rand(3), 1, 0, 15)
    yield lambda: torch._fake_quantize_learnable_per_tensor_affine(rand(3), rand(1), rand(1), 0, 15)


@functools.cache
def given():
    """Positional arguments, by the name of an overload or of all that share a stem."""
    torch.manual_seed(0)
    x, y, cube, row = torch.rand(16, 16), torch.rand(16, 16), torch.rand(2, 4, 4), torch.rand(16)
    one, count = torch.ones(1), torch.ones(1, dtype=torch.int32)
    octets, float8 = (x * 9).to(torch.int8), x.to(torch.float8_e4m3fn)
    glu, half = F.glu(x), x[:, :8]
    mean, spread = x.mean(0), (x.var(0, correction=0) + 0.5).rsqrt()
    narrow, narrow_cube = octets.bfloat16(), cube.bfloat16()
    rows, starts = x.view(8, 2, 16), torch.tensor([0, 3, 8], dtype=torch.int32)
    packing = starts, starts, 5, 5, 0.0, True
    return {
        "flash_attention_forward": [(rows, rows, rows, *packing, False)],
        "flash_attention_backward": [(*[rows] * 5, x[:2, :8], *packing, one.long(), one.long())],
        "amp_update_scale": [(one, count, one - 1, 2.0, 0.5, 2)],
        "_assert_async.msg": [(one, "never seen")],
        "copy_from": [(x, y)],
        "copy_from_and_resize": [(x, y)],
        "fused_moving_avg_obs_fq_helper": [
            (x, one.long(), one.long(), -one, one, one, count, 0.1, 0, 15, 0)
        ],
        "masked_softmax_backward": [(x, y, x > 0.5, 1)],
        "grouped_mm": [(cube, cube)],
        "int_mm": [(octets, octets.t())],
        "scaled_mm": [(float8, float8.t(), one, one * 2, None, None, torch.float32)],
        "scaled_mm_v2": [
            (float8, float8.t(), [one], [0], [0], [one], [0], [0], None, torch.float32)
        ],
        "weight_int8pack_mm": [(x, octets, row)],
        "mm.dtype": [(narrow, narrow, torch.float32)],
        "bmm.dtype": [(narrow_cube, narrow_cube, torch.float32)],
        "addmm.dtype": [(x, narrow, narrow, torch.float32)],
        "baddbmm.dtype": [(cube, narrow_cube, narrow_cube, torch.float32)],
        "batch_norm_stats": [(x, 0.5)],
        "batch_norm_update_stats": [(x, row, row, 0.1)],
        "batch_norm_elemt": [(x, row, row, mean, spread, 0.5)],
        "batch_norm_gather_stats_with_counts": [(x, x[:2], y[:2], row, row, 0.1, 0.5, row[:2])],
        "batch_norm_backward": [(y, x, row, row, row, mean, spread, True, 0.5, [True] * 3, one)],
        "batch_norm_backward_reduce": [(y, x, mean, spread, row, True, True, True)],
        "batch_norm_backward_elemt": [(y, x, mean, spread, row, row, row, count * 16)],
        "glu_jvp": [(glu, x, y, 1)],
        "glu_backward_jvp": [(torch.ops.aten.glu_backward(half, x, 1), half, x, half, y, 1)],
        "convolution_overrideable": [(cube, cube, None, [1], [1], [1], False, [0], 1)],
        "convolution_backward_overrideable": [
            (cube[:, :2, :3], cube, cube, [1], [1], [1], False, [0], 1, [True] * 3)
        ],
        "fake_quantize_per_channel_affine_cachemask": [(x, row / 9, count.repeat(16), 0, 0, 15)],
        "fake_quantize_per_tensor_affine_cachemask_tensor_qparams": [
            (x, one / 9, count, one.long(), 0, 15)
        ],
        "pack_padded_sequence_backward": [(x[:3], [2, 2, 16], torch.tensor([2, 1]), False)],
        "binary_cross_entropy": [(x, y, None, 0)],
        "norm.dtype": [(x.double(), 2, [0], False, torch.float64)],
        "random_.from": [(x, 2, 5)],
        "random.from": [(x, 2, 5)],
        "set_.source_Storage": [(row, x.untyped_storage())],
        "set_.source_Storage_storage_offset": [(row, x.untyped_storage(), 3, [2, 2], [5, 1])],
        "clip": [(x, 0.25, 0.5)],
        "masked_softmax": [(x, y > 0.9, 1, 2)],
    }  # fmt: skip


# For ops that have no kernel on the CPU. Those that are not here are compared with it through the
# layers that call them, in other tests.
REFERENCES = {
    "mm.dtype": lambda a, b, _: a.float() @ b.float(),
    "bmm.dtype": lambda a, b, _: a.float() @ b.float(),
    "addmm.dtype": lambda x, a, b, _: x + a.float() @ b.float(),
    "baddbmm.dtype": lambda x, a, b, _: x + a.float() @ b.float(),
    "_grouped_mm": operator.matmul,
    "batch_norm_stats": lambda x, eps: (x.mean(0), (x.var(0, correction=0) + eps).rsqrt()),
    "batch_norm_elemt": lambda x, scale, shift, mean, spread, _: (
        (x - mean) * spread * scale + shift
    ),
}
