"""Small random models of the architectures in Transformers' auto mappings."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from torch_tpu._cli.compat.models import shrink, subject

# An architecture is run with the first of its heads that works on the CPU. Each holds the base.
_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM_", "SPEECH_SEQ_2_SEQ_", "CAUSAL_LM_", "IMAGE_TEXT_TO_TEXT_")
_BATCH, _LENGTH = 2, 9
# What models need and their default configs leave out.
_UNSET = {"pad_token_id": 0, "attn_layer_indices": [1], "prediction_length": 4}
# Other models do without these, so they are tried later.
_GUESSES = {
    "vocab_size": shrink.VOCABULARY,
    "head_dim": 64,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 64,
    "num_experts": 8,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
}


def names() -> list[str]:
    return sorted(
        {*modeling_auto.MODEL_MAPPING_NAMES, *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    )


def _classes(name: str) -> list[Any]:
    mappings = [getattr(modeling_auto, f"MODEL_FOR_{head}MAPPING_NAMES") for head in _HEADS]
    found = [mapping.get(name) for mapping in (*mappings, modeling_auto.MODEL_MAPPING_NAMES)]
    first = [each if isinstance(each, str) else each[0] for each in found if each]
    return [getattr(hf, each) for each in dict.fromkeys(first)]


def _settings(config: Any) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(config) if field.init}
    return {name: value for name, value in vars(config).items() if name in names}


def _parts(config: Any) -> Iterator[dict[str, Any]]:
    yield _settings(config)
    for value in vars(config).values():
        if isinstance(value, hf.PreTrainedConfig):
            yield from _parts(value)


def _shrunk(config: Any, layers: int | None, widths: dict[int, int] | None, unset: Any) -> Any:
    settings = {
        name: _shrunk(value, layers, widths, unset)
        if isinstance(value, hf.PreTrainedConfig)
        else value
        for name, value in _settings(config).items()
    }
    changes = {} if widths is None else shrink.narrow(settings, widths)
    changes |= shrink.thin(settings) | (shrink.shorten(settings, layers) if layers else {})
    changes |= {name: value for name, value in unset.items() if settings.get(name, 0) is None}
    if settings.get("is_encoder_decoder") and settings.get("decoder_start_token_id") is None:
        changes["decoder_start_token_id"] = 0
    return type(config)(**settings | changes)


def small_config(
    name: str, layers: int | None = 2, narrow: bool = True, unset: Any = _UNSET
) -> Any:
    config = hf.CONFIG_MAPPING[name]()
    widths: dict[int, int] = {}
    for part in _parts(config):
        widths = shrink.narrower_widths(part) | widths
    return _shrunk(config, layers, widths if narrow else None, unset)


def _find(config: Any, *names: str, default: Any) -> Any:
    return next(
        (part[name] for name in names for part in _parts(config) if part.get(name)), default
    )


def _media(config: Any) -> dict[str, list[torch.Tensor]]:
    """What a model might take in place of text, in each shape that it might want."""
    vision = getattr(config, "vision_config", None) or config
    size = _find(vision, "image_size", default=64)
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    channels = _find(vision, "num_channels", "in_channels", default=3)
    channels = channels if isinstance(channels, int) else 3
    frames = _find(config, "num_frames", default=2)
    bins = _find(config, "num_mel_bins", "feature_projection_input_dim", "feature_size", default=80)
    steps = 2 * _find(config, "max_source_positions", default=32)
    shapes: dict[str, list[tuple[int, ...]]] = {
        "pixel_values": [(channels, height, width), (frames, channels, height, width)],
        "pixel_values_videos": [(frames, channels, height, width)],
        "input_features": [(64, bins), (bins, steps)],
        "input_values": [
            (4000,),
            (1, 3840),
            (_find(config, "max_length", default=64), bins),
        ],
        "past_values": [(_find(config, "context_length", default=32), 1), (64,)],
    }
    # Very large pictures cost time, and the position embeddings of most models stretch.
    if height > 256:
        shapes["pixel_values"].insert(0, (channels, 128, 128))
    return {name: [torch.randn(_BATCH, *each) for each in all_] for name, all_ in shapes.items()}


def ways_to_call(model: Any) -> Iterator[dict[str, Any]]:
    accepted = inspect.signature(model.forward).parameters
    tokens = torch.randint(4, 24, (_BATCH, _LENGTH))
    mask = torch.ones_like(tokens)
    mask[0, :2] = 0
    texts = [{"input_ids": tokens, "attention_mask": mask}, {"input_ids": tokens}]
    texts = [text for text in texts if text.keys() <= accepted.keys()]
    decoder = {"decoder_input_ids": tokens[:, :5]} if "decoder_input_ids" in accepted else {}
    media = [
        {name: tensor}
        for name, tensors in _media(model.config).items()
        if name in accepted
        for tensor in tensors
    ]
    for name in ("input_features_mask", "feature_attention_mask"):
        if name in accepted:
            sounds = [each["input_features"] for each in media if "input_features" in each]
            media += [
                {"input_features": x, name: torch.ones(_BATCH, x.size(axis), dtype=torch.long)}
                for x, axis in zip(sounds, (1, 2), strict=False)
            ]
    if "grid_thw" in accepted:
        side = _find(model.config, "patch_size", default=14)
        size = 3 * _find(model.config, "temporal_patch_size", default=1) * side * side
        patches, grid = torch.randn(16, size), {"grid_thw": torch.tensor([[1, 4, 4]])}
        shaped = (patches, patches.view(16, -1, side, side))
        media = [{next(iter(accepted)): x, **grid} for x in shaped]
    both = [text | medium for text in texts[:1] for medium in media]
    for inputs in (*both, *texts, *media):
        yield inputs | decoder


def attempts(name: str) -> Iterator[tuple[Callable[[], Any], Callable[[Any], Iterator[Any]]]]:
    """Ways to build the model, the smallest first, each with ways to call it."""

    def make(model_class: Any, layers: int | None, narrow: bool, unset: Any) -> Any:
        config = small_config(name, layers, narrow, unset)
        if not isinstance(config, model_class.config_class):
            config = config.get_text_config()
        return subject.build(lambda: model_class._from_config(config))

    for way in (
        (2, True, _UNSET),
        (2, True, _UNSET | _GUESSES),
        (4, True, _UNSET),
        (2, False, _UNSET),
        (None, True, _UNSET),
    ):
        for model_class in _classes(name):
            yield functools.partial(make, model_class, *way), ways_to_call
