"""Small random models of Diffusers' classes."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import torch

from torch_tpu._cli.compat.models import shrink, subject

_BATCH, _LENGTH = 1, 6
_CHANNELS = re.compile(r"(.*_)?block_out_channels|base_dim|(model|base|nf)_channels")
_TEXT_WIDTHS = (
    "joint_attention_dim",
    "caption_channels",
    "text_embed_dim",
    "text_dim",
    "cap_feat_dim",
    "context_in_dim",
    "cross_attention_dim",
)


def names() -> list[str]:
    modules = diffusers.models._import_structure.values()
    classes = {name: getattr(diffusers.models, name) for module in modules for name in module}
    return sorted(
        name
        for name, each in classes.items()
        if inspect.isclass(each) and diffusers.ModelMixin in each.__mro__[1:]
    )


def _shrunk(model_class: Any, narrow: bool) -> dict[str, Any]:
    parameters = inspect.signature(model_class.__init__).parameters.items()
    settings = {name: each.default for name, each in parameters if each.default is not each.empty}
    changes = shrink.narrow(settings, shrink.narrower_widths(settings)) if narrow else {}
    changes |= shrink.thin(settings) | shrink.shorten(settings, 2)
    for name, value in settings.items():
        if narrow and _CHANNELS.fullmatch(name) and value:
            many = isinstance(value, list | tuple)
            changes[name] = tuple(32 * min(i + 1, 2) for i in range(len(value))) if many else 32
    return changes


def _inputs(model: Any) -> Iterator[dict[str, Any]]:
    accepted = inspect.signature(model.forward).parameters

    def setting(*names: str, default: int) -> int:
        values = (model.config.get(name) for name in names)
        return next((value for value in values if type(value) is int), default)

    channels = setting("in_channels", "audio_channels", "input_channels", default=3)
    pooled = setting("pooled_projection_dim", default=768)
    step = torch.full((_BATCH,), 7.0)
    extras = {
        "timestep": step,
        "timesteps": step,
        "encoder_hidden_states": torch.randn(_BATCH, _LENGTH, setting(*_TEXT_WIDTHS, default=768)),
        "pooled_projections": torch.randn(_BATCH, pooled),
        "img_ids": torch.randint(
            0, 4, (16, len(model.config.get("axes_dims_rope", "xyz")))
        ).float(),
        "txt_ids": torch.zeros(_LENGTH, len(model.config.get("axes_dims_rope", "xyz"))),
    }
    optional = {
        "guidance": step,
        "class_labels": torch.ones(_BATCH, dtype=torch.long),
        "encoder_attention_mask": torch.ones(_BATCH, _LENGTH),
        "attention_mask": torch.ones(_BATCH, _LENGTH),
    }
    needed = {name for name, each in accepted.items() if each.default is each.empty}
    pictures = [(channels, 32, 32), (channels, 5, 32, 32), (channels, 2048)]
    latents = [(channels, 16, 16), (channels, 2, 8, 8), (2, channels, 8, 8), (16, channels)]
    for shape in latents if "timestep" in accepted else pictures:
        sample = {next(iter(accepted)): torch.randn(_BATCH, *shape)}
        inputs = {name: x for name, x in extras.items() if name in accepted} | sample
        inputs |= {name: x for name, x in optional.items() if name in needed}
        if "controlnet_cond" in accepted:
            inputs["controlnet_cond"] = torch.randn(_BATCH, *shape)
        yield inputs
        for name in sorted(optional.keys() & accepted.keys() - needed):
            yield inputs | {name: optional[name]}


def attempts(name: str) -> Iterator[tuple[Callable[[], Any], Callable[[Any], Iterator[Any]]]]:
    """Ways to build the model, the smallest first, each with ways to call it."""

    def make(narrow: bool) -> Any:
        model_class = getattr(diffusers.models, name)
        return subject.build(lambda: model_class(**_shrunk(model_class, narrow)))

    for narrow in (True, False):
        yield functools.partial(make, narrow), _inputs
