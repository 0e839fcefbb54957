"""Checkpoints that the libraries make, and the same weights dequantised on the CPU."""

import copy
import functools
import json

import torch
import transformers as hf
from safetensors.torch import save_file


def build(kind="llama", dtype=torch.float32, **changes):
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = hf.AutoConfig.for_model(kind, **sizes | changes, initializer_range=0.06)
    return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def load(folder, device="cpu", **options):
    return hf.AutoModelForCausalLM.from_pretrained(folder, device_map=device, **options)


def quantized_on_loading(model, folder, config, device="cpu"):
    model.save_pretrained(folder / "plain")
    quantized = load(folder / "plain", device, quantization_config=config, dtype=model.dtype)
    quantized.save_pretrained(folder)
    return quantized


def with_weights(model, quantized, dequantize):
    reference = copy.deepcopy(model)
    for name, module in quantized.named_modules():
        if name.endswith("_proj"):
            reference.get_submodule(name).weight.data.copy_(dequantize(module))
    return reference


def torchao(name, model, folder, **options):
    from torchao import quantization

    config = hf.TorchAoConfig(getattr(quantization, name)(**options))
    # The last asks for a GPU.
    device = "tpu" if name.startswith("Float8Dynamic") else "cpu"
    quantized = quantized_on_loading(model, folder, config, device).cpu()
    if "Dynamic" in name:
        return quantized
    return with_weights(model, quantized, lambda layer: layer.weight.dequantize())


def torchao_int4(model, folder, group=64):
    """Without CUDA, torchao can make it only on "tpu"."""
    from torchao.quantization import Int4WeightOnlyConfig

    def dequantize(layer):
        codes, scale, zero = (
            getattr(layer.weight, x).cpu() for x in ("qdata", "scale", "zero_point")
        )
        numbers = torch.stack([codes << 4 >> 4, codes >> 4], 2).view(len(codes), -1, group)
        return (numbers * scale.T[..., None].float() + zero.T[..., None]).flatten(1)

    config = hf.TorchAoConfig(Int4WeightOnlyConfig(group))
    reference = with_weights(model, quantized_on_loading(model, folder, config, "tpu"), dequantize)
    for rounded, weight in zip(reference.parameters(), model.parameters(), strict=True):
        assert (rounded - weight).abs().max() <= weight.abs().max() / 13
    return reference


def nf4(model, folder, **options):
    from bitsandbytes.functional import dequantize_4bit

    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": model.dtype} | options
    quantized = quantized_on_loading(
        model, folder, hf.BitsAndBytesConfig(load_in_4bit=True, **options)
    )
    return with_weights(model, quantized, lambda x: dequantize_4bit(x.weight, x.weight.quant_state))


def llm_int8(model, folder):
    config = hf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=2.5)
    return quantized_on_loading(model, folder, config)


def compressed(preset, model, folder, **changes):
    """The scales span each group's range, as the simplest observer would have them."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import (
        calculate_qparams,
        generate_gparam,
        is_module_quantized,
    )

    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = given = scheme.weights.model_copy(update=changes)
    model = copy.deepcopy(model)
    config = ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for layer in filter(is_module_quantized, model.modules()):
        rows, groups = torch.atleast_2d(layer.weight_scale).shape
        blocks = layer.weight.data.view(rows, layer.out_features // rows, groups, -1)
        overall = None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data.copy_(
                generate_gparam(blocks.min(), blocks.max())
            )
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), given, overall)
        layer.weight_scale.data.copy_(scale.view(layer.weight_scale.shape))
        layer.weight_zero_point.data.copy_(zero.view(layer.weight_zero_point.shape))
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.05)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model.to(model.lm_head.weight.dtype)


def fine_grained(model, folder):
    """Without a GPU, Transformers can make it only on "tpu"."""
    config = hf.FineGrainedFP8Config(weight_block_size=(64, 64))
    tensors = quantized_on_loading(model, folder, config, "tpu").cpu().state_dict()
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        scales = tensors.pop(name).repeat_interleave(64, -1).repeat_interleave(64, -2)
        tensors[name[:-10]] = tensors[name[:-10]].float() * scales
    reference = copy.deepcopy(model)
    reference.load_state_dict(tensors)
    return reference


def mxfp4(model, folder):
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    tensors = {}
    for name, x in model.state_dict().items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors[name] = x
            continue
        scales, pairs = to_mx(x.mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        tensors[f"{name}_scales"] = scales.view(torch.uint8)
        tensors[f"{name}_blocks"] = pairs.view(torch.uint8).unflatten(-1, (-1, 16))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return load(folder, quantization_config=hf.Mxfp4Config(dequantize=True)).to(model.dtype)


def of(function, *arguments, **options):
    return functools.partial(function, *arguments, **options)


# Each saves a model to a folder, and gives the reference.
SCHEMES = {
    "torchao-int8": of(torchao, "Int8WeightOnlyConfig"),
    "torchao-int4": torchao_int4,
    "torchao-int8-dynamic": of(torchao, "Int8DynamicActivationInt8WeightConfig"),
    "torchao-float8": of(torchao, "Float8WeightOnlyConfig"),
    "torchao-float8-dynamic": of(torchao, "Float8DynamicActivationFloat8WeightConfig"),
    "torchao-intx": of(torchao, "IntxWeightOnlyConfig"),
    "bnb-nf4": nf4,
    "bnb-fp4-nested": of(nf4, bnb_4bit_quant_type="fp4", bnb_4bit_use_double_quant=True),
    "bnb-int8": llm_int8,
    "W4A16": of(compressed, "W4A16"),
    "W4A16_ASYM": of(compressed, "W4A16_ASYM"),
    "W8A16": of(compressed, "W8A16"),
    "W8A8": of(compressed, "W8A8"),
    "FP8": of(compressed, "FP8"),
    "FP8_DYNAMIC": of(compressed, "FP8_DYNAMIC"),
    "FP8_BLOCK": of(compressed, "FP8_BLOCK"),
    "NVFP4A16": of(compressed, "NVFP4A16"),
    "MXFP4A16": of(compressed, "MXFP4A16"),
    "fine-grained-fp8": fine_grained,
    "fine-grained-fp8-experts": fine_grained,
    "mxfp4": mxfp4,
}
MODELS = {
    # On the CPU, torchao takes one scale for 128 by 128 weights for a scale of blocks.
    "torchao-float8-dynamic": {"hidden_size": 256},
    "FP8_BLOCK": {"hidden_size": 256, "head_dim": 64},
    "fine-grained-fp8-experts": {
        "kind": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    },
    "mxfp4": {"kind": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2},
}
