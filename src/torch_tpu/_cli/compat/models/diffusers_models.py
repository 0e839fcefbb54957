"""Small random models of Diffusers' classes."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import diffusers

from torch_tpu._cli.compat.models import diffusers_inputs, shrink, subject

_CHANNELS = re.compile(
    r"(.*_)?block_out_channels|(decoder_)?base_dim|(model|base|nf|mid|hidden)_channels|ch|channels"
    r"|(en|de)coder_(channels|dim|hidden_size)|(enc|dec)_dim"
)
_WIDE = re.compile(r".*(_dim\d?|_dim_t5|_channels?|_features|hidden_size)")
_BLOCKS = re.compile(r"num_\w+_blocks|\w+_depth|mmdit_layers|nlayers")
# What models need and their defaults leave out.
_UNSET = {
    **dict.fromkeys(("in_channels", "out_channels", "latent_channels"), 32),
    **dict.fromkeys(("text_encoder_dim", "text_encoder_1_dim", "langauge_model_dim"), 32),
    **dict.fromkeys(("conditioning_dim", "caption_channels"), 32),
    "patch_size": 2,
    "norm_num_groups": 8,
}
# Defaults that do not fit each other, or fit no smaller model.
_SMALL_VIDEO = {"sample_width": 8, "sample_height": 8, "sample_frames": 5}
_SHORT_TEXT = {"text_len": 6, "text_len_t5": 6, "use_style_cond_and_image_meta_size": False}
_SETTINGS: dict[str, dict[str, Any]] = {
    "AutoencoderKLHunyuanImage": {"block_out_channels": (32, 64), "layers_per_block": 1}
    | {"spatial_compression_ratio": 2, "sample_size": 32},
    "AutoencoderKLMiniMaxH3Audio": {"decoder_dim": 128, "latent_dim": 512},
    "AutoencoderOobleck": {"decoder_input_channels": 16},
    "CogVideoXTransformer3DModel": _SMALL_VIDEO | {"max_text_seq_length": 6},
    "ConsisIDTransformer3DModel": _SMALL_VIDEO | {"max_text_seq_length": 6},
    "CosmosTransformer3DModel": {"concat_padding_mask": False},
    "DreamLiteTransformer2DModel": {"patch_size": None, "caption_channels": None},
    "DreamLiteUNetModel": {"attention_head_dim": 8},
    "HunyuanDiT2DControlNetModel": _SHORT_TEXT | {"transformer_num_layers": 4, "hidden_size": 176},
    "HunyuanDiT2DModel": _SHORT_TEXT | {"hidden_size": 176},
    "I2VGenXLUNet": {"attention_head_dim": 8},
    "Kandinsky3UNet": {"groups": 4, "attention_head_dim": 8}
    | {"block_out_channels": (16, 32, 64, 128)},
    "LatteTransformer3DModel": {"norm_type": "ada_norm_single", "video_length": 2}
    | {"sample_size": 8, "cross_attention_dim": 176},
    "MMAudioVocoder": {"upsample_rates": (2, 2), "upsample_kernel_sizes": (4, 4)},
    "PriorTransformer": {"num_embeddings": 6},
    "StableAudioProjectionModel": {"min_value": 0, "max_value": 8},
    "Transformer2DModel": {"patch_size": None, "caption_channels": None},
    "UNet1DModel": {"extra_in_channels": 16},
    "UNet3DConditionModel": {"attention_head_dim": 8},
    "UNetSpatioTemporalConditionModel": {"num_attention_heads": (2, 2, 2, 2)},
    "WanVACETransformer3DModel": {"vace_layers": [0], "vace_in_channels": 16},
}


def names() -> list[str]:
    modules = diffusers.models._import_structure.values()
    classes = {name: getattr(diffusers.models, name) for module in modules for name in module}
    return sorted(
        name
        for name, each in classes.items()
        if inspect.isclass(each) and diffusers.ModelMixin in each.__mro__[1:]
    )


def _narrower(settings: shrink.Settings) -> dict[str, Any]:
    """Two heads, and a sixteenth of the other large widths, so that what was equal stays so."""
    changes: dict[str, Any] = {}
    made_of_heads = {}
    for name, heads in settings.items():
        size = settings.get(name.replace("num_attention_heads", "attention_head_dim"))
        if name.endswith("num_attention_heads") and type(heads) is int and type(size) is int:
            changes[name] = min(heads, 2)
            made_of_heads[heads * size] = changes[name] * size
    for name, value in settings.items():
        if _CHANNELS.fullmatch(name) and isinstance(value, list | tuple):
            changes[name] = tuple(32 * min(i + 1, 2) for i in range(len(value)))
        elif type(value) is not int:
            continue
        elif name == "norm_num_groups":
            # With one channel in a group, the gradient of the bias before it is rounding alone.
            changes[name] = min(value, 8)
        elif _BLOCKS.fullmatch(name):
            changes[name] = min(value, 2)
        elif _WIDE.fullmatch(name) and value >= 1024:
            changes[name] = made_of_heads.get(value, value // 16)
        elif _CHANNELS.fullmatch(name):
            changes[name] = min(value, 32)
    return changes


def _shrunk(model_class: Any, narrow: bool, unset: shrink.Settings) -> dict[str, Any]:
    parameters = inspect.signature(model_class.__init__).parameters
    settings = {name: x.default for name, x in parameters.items() if x.default is not x.empty}
    changes = {k: x for k, x in unset.items() if k in parameters and settings.get(k) is None}
    if narrow:
        changes |= _narrower(settings) | shrink.narrow(settings, shrink.narrower_widths(settings))
    changes |= shrink.thin(settings) | shrink.shorten(settings, 2)
    own = _SETTINGS.get(model_class.__name__, {})
    return changes | {name: value for name, value in own.items() if name in parameters}


def attempts(name: str) -> Iterator[tuple[Callable[[], Any], Callable[[Any], Iterator[Any]]]]:
    """Ways to build the model, the smallest first, each with ways to call it."""

    def make(narrow: bool, unset: shrink.Settings) -> Any:
        model_class = getattr(diffusers.models, name)
        return subject.build(lambda: model_class(**_shrunk(model_class, narrow, unset)))

    for way in ((True, {}), (True, _UNSET), (False, {})):
        yield functools.partial(make, *way), diffusers_inputs.ways_to_call
