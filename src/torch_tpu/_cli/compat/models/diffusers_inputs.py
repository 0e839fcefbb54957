"""Guesses what a model of Diffusers takes, from the names of its arguments."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

Inputs = dict[str, Any]

_LENGTH, _SIDE = 6, 4
_TEXT_WIDTHS = (
    *("joint_attention_dim", "caption_channels", "text_embed_dim", "text_dim", "cap_feat_dim"),
    *("context_in_dim", "cross_attention_dim"),
)
# Tensors whose last size is found by trying. These are the sizes between the batch and that one.
_OF_SOME_WIDTH: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("encoder_hidden_states", "encoder_hidden_states_2", "text_bth"), (_LENGTH,)),
    **dict.fromkeys(("encoder_hidden_states_t5", "hidden_states_1", "clip_text"), (_LENGTH,)),
    **dict.fromkeys(("pooled_projections", "proj_embedding", "pooled_text_emb"), ()),
    **dict.fromkeys(("clip_text_pooled", "global_hidden_states", "image_embeddings"), (1,)),
    "image_embeds": (3,),
}
# Each such tensor starts with a prime of its own, by which a layer that refuses it can name it.
_PRIMES = (37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89)
# Given whenever they are accepted. Models often need them although they have defaults.
_USUAL = {"timestep", "timesteps", "encoder_hidden_states", "pooled_projections"}
_USUAL |= {"img_ids", "txt_ids"}
_LIKE_THE_SAMPLE = ("controlnet_cond", "image_latents", "latent_cond", "control_hidden_states")


def _setting(model: Any, *names: str, default: int) -> int:
    values = (getattr(model, "config", {}).get(name) for name in names)
    return next((value for value in values if type(value) is int), default)


def _of_known_shape(model: Any) -> Inputs:
    step, mask = torch.full((1,), 7.0), torch.ones(1, _LENGTH, dtype=torch.bool)
    axes = len(getattr(model, "config", {}).get("axes_dims_rope") or "xyz")
    steps = ("timestep", "timesteps", "timestep_r", "r_timestep", "guidance")
    masks = ("attention_mask", "encoder_attention_mask", "encoder_attention_mask_2")
    text_masks = ("text_embedding_mask", "text_embedding_mask_t5", "encoder_hidden_states_mask")
    return {
        **dict.fromkeys(steps, step),
        **dict.fromkeys((*masks, *text_masks, "encoder_mask"), mask),
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), torch.full((1, 2), 16.0)),
        **dict.fromkeys(("height", "width"), _SIDE),
        # The sine of 10,000 times this is taken, so a large one would magnify the last bit.
        "timestep_ratio": torch.full((1,), 0.01),
        "num_frames": 1,
        "fps": torch.tensor([8]),
        "class_labels": torch.ones(1, dtype=torch.long),
        "img_ids": torch.randint(0, _SIDE, (_SIDE**2, axes)).float(),
        "txt_ids": torch.zeros(_LENGTH, axes),
        "img_shapes": [(1, _SIDE, _SIDE)],
        "text_lens": torch.tensor([_LENGTH]),
        "added_time_ids": torch.ones(1, 3),
        "target_input_ids": torch.arange(_LENGTH)[None],
        "padding_mask": torch.zeros(1, 1, 8, 8),
        "added_cond_kwargs": {"resolution": torch.ones(1, 2), "aspect_ratio": torch.ones(1, 1)},
    }


def _sample_shapes(channels: int, is_latent: bool) -> list[tuple[int, ...]]:
    if is_latent:
        pictures = [(channels, 16, 16), (channels, 2, 8, 8), (2, channels, 8, 8)]
        return [*pictures, (_SIDE**2, channels), (channels, 16), (channels,)]
    sounds_and_tokens = [(channels, 2048), (_LENGTH, channels), (channels,)]
    films = [(channels, frames, side, side) for frames, side in ((5, 32), (1, 32), (1, 64))]
    return [(channels, 32, 32), *films, *sounds_and_tokens]


class _Refused(Exception):
    """A layer was given the first argument as a width, and wants the second."""


def _check_width(layer: Any, args: tuple[Any, ...]) -> None:
    weight = getattr(layer, "weight", None)
    if weight is None or not args or not isinstance(args[0], torch.Tensor):
        return
    if isinstance(layer, torch.nn.modules.conv._ConvNd):
        given, wanted = args[0].size(1), layer.in_channels
    elif isinstance(layer, torch.nn.Linear) or type(layer).__name__ in ("LayerNorm", "RMSNorm"):
        given, wanted = args[0].size(-1), weight.size(-1)
    else:
        return
    if given != wanted:
        raise _Refused(given, wanted)


def _fitted(model: Any, make: Callable[[dict[str, int]], Inputs], widths: dict[str, int]) -> Inputs:
    """Calls the model until no layer refuses one of the `widths`."""
    with torch.no_grad(), torch.nn.modules.module.register_module_forward_pre_hook(_check_width):
        for _ in widths:
            try:
                with contextlib.suppress(RuntimeError, ValueError, TypeError, AttributeError):
                    model(**make(widths))
                break
            except _Refused as refusal:
                given, wanted = refusal.args
                widths = {
                    name: max(wanted * x // given, 1) if x in _PRIMES and given % x == 0 else x
                    for name, x in widths.items()
                }
            except Exception:
                # The caller meets this error again, and reports it.
                break
    # What reaches no such layer is joined to something of the model's own width.
    text = _setting(model, *_TEXT_WIDTHS, default=768)
    guesses = {"encoder_hidden_states_t5": _setting(model, "cross_attention_dim_t5", default=text)}
    return make(
        {name: guesses.get(name, text) if x in _PRIMES else x for name, x in widths.items()}
    )


def ways_to_call(model: Any) -> Iterator[Inputs]:
    accepted = inspect.signature(model.forward).parameters
    if not accepted:
        return
    first, known = next(iter(accepted)), _of_known_shape(model)
    needed = {name for name, each in accepted.items() if each.default is each.empty} | _USUAL
    optional = sorted((known.keys() | _OF_SOME_WIDTH.keys()) & accepted.keys() - needed)
    channels = _setting(
        model,
        *("in_channels", "audio_channels", "input_channels", "in_visual_dim", "io_channels"),
        *("latent_channels", "hidden_size") if "sample" not in accepted else (),
        default=0,
    )

    is_latent = first != "sample" or not accepted.keys().isdisjoint(("timestep", "timestep_ratio"))

    def make(names: set[str], layout: int, widths: dict[str, int]) -> Inputs:
        shape = _sample_shapes(widths[first], is_latent)[layout]
        inputs = {name: x for name, x in known.items() if name in names}
        for name in widths.keys() - {first}:
            inputs[name] = torch.randn(1, *_OF_SOME_WIDTH[name], widths[name])
        for name in accepted.keys() & {first, *_LIKE_THE_SAMPLE}:
            inputs[name] = torch.randn(1, *shape)
        if "controlnet_cond" in accepted and first == "sample" and len(shape) == 3:
            inputs["controlnet_cond"] = torch.randn(1, 3, *(8 * side for side in shape[1:]))
        return dict(sorted(inputs.items()))

    together = [name for name in optional if name not in ("timestep_r", "guidance")]
    for extra in ([], *([name] for name in optional), *[together][: len(together) > 1]):
        names = accepted.keys() & {*needed, *extra}
        unknown = dict(zip(sorted(names & _OF_SOME_WIDTH.keys()), _PRIMES[1:], strict=False))
        for width in (channels or 3, _PRIMES[0], 1):
            for layout in range(len(_sample_shapes(width, is_latent))):
                yield _fitted(
                    model, functools.partial(make, names, layout), unknown | {first: width}
                )
