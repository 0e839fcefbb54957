"""Makes a model's settings small, going by their names. Heads keep their size, so that what is
tied to it, such as the sections of a rotary embedding, still fits."""

import re
from collections.abc import Mapping
from typing import Any

Settings = Mapping[str, Any]

VOCABULARY = 384
_MOST_EXPERTS = 8
_MOST_WIDTH = 128

_DEPTH = re.compile(
    r"(.*_)?(n|num)_(\w+_)?layers?|(.*_)?(en|de)coder_layers|depth|layers|resampler_depth"
)
_NOT_DEPTH = re.compile(r".*(shared|feat_extract|dense|nextn|mtp|adapter|hash).*")
# With these, two layers are of two kinds.
_IN_FEW_LAYERS = {
    "first_k_dense_replace": 1,
    "num_dense_layers": 1,
    "num_kv_shared_layers": 0,
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
}
_EXPERTS = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts")
_CHOSEN = re.compile(r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|num_selected_experts")
_INNER = re.compile(
    r".*intermediate_size(_mlp)?|.*ffn_dim|d_ff|d_inner|n_inner|mlp_dim|.*ffn_hidden_size"
    r"|moe_hidden_size|dim_feedforward|.*feedforward_dim|.*_lora_rank|.*linear_units"
)
_WIDTHS = ("hidden_size", "d_model", "n_embd", "embed_dim", "emb_dim", "dim")
_HEADS = re.compile(
    r"((en|de)coder_)?(num_|n_)?((self_|cross_)?attention_)?heads?|swa_num_attention_heads"
)
_TIED_TO_WIDTH = re.compile(r".*(hidden|embed|proj|_dim$|d_model|n_embd|^dim$|output_size).*")
_TOKEN = re.compile(r".*token(_id|_index)s?|image_patch_id")


def _numbers(settings: Settings, pattern: re.Pattern[str]) -> dict[str, int]:
    return {
        name: value
        for name, value in settings.items()
        if type(value) is int and pattern.fullmatch(name)
    }


def _heads(settings: Settings) -> dict[str, int]:
    return {name: count for name, count in _numbers(settings, _HEADS).items() if count > 0}


def narrower_widths(settings: Settings) -> dict[int, int]:
    """The model's width, and what it becomes with two heads."""
    width = next((settings[name] for name in _WIDTHS if type(settings.get(name)) is int), 0)
    heads = max(_heads(settings).values(), default=0)
    if width <= _MOST_WIDTH:
        return {}
    is_made_of_heads = heads and width % heads == 0 and (width // heads) % 2 == 0
    return {width: min(width, 2 * width // heads if is_made_of_heads else _MOST_WIDTH)}


def narrow(settings: Settings, widths: Mapping[int, int]) -> dict[str, Any]:
    """`widths` covers the whole model, since one part is often told the width of another."""
    changes: dict[str, Any] = {
        name: widths[value]
        for name, value in _numbers(settings, _TIED_TO_WIDTH).items()
        if value in widths and "head" not in name and "position" not in name
    }
    heads = _heads(settings)
    if narrower_widths(settings) or "attention_head_dim" in settings:
        changes |= {name: min(count, 2) for name, count in heads.items()}
        for name, count in _numbers(settings, re.compile(r".*(key_value|kv)_heads")).items():
            changes[name] = 2 if count in heads.values() else 1
    # The heads of a state-space layer must fill its width.
    for old, new in narrower_widths(settings).items():
        for name, size in _numbers(settings, re.compile(r"mamba_(n_heads|d_ssm)")).items():
            changes[name] = max(size * new // old, 1)
        changes |= dict.fromkeys(_numbers(settings, re.compile(r"(mamba_)?n_groups")), 1)
    return changes


def _choose_layers(kinds: list[tuple[Any, ...]]) -> list[int]:
    """The first of each kind, and at least two."""
    firsts = sorted({kinds.index(kind) for kind in kinds})[:4]
    return firsts if len(firsts) > 1 else [0, 1]


def shorten(settings: Settings, least: int) -> dict[str, Any]:
    """Keeps `least` layers, or one of each kind where there is a list of them."""
    changes: dict[str, Any] = {}
    for name, depth in _numbers(settings, _DEPTH).items():
        if depth <= least or _NOT_DEPTH.fullmatch(name):
            continue
        lists = {
            key: value
            for key, value in settings.items()
            if isinstance(value, list | tuple) and len(value) == depth and "conv" not in key
        }
        chosen = list(range(least))
        if lists and least == 2:
            chosen = _choose_layers(list(zip(*lists.values(), strict=True)))
        changes[name] = len(chosen)
        changes |= {key: type(value)(value[i] for i in chosen) for key, value in lists.items()}
    changes |= {"depth_coefficient": 0.5} if "depth_coefficient" in settings else {}
    for name in ("depths", "layers_per_block", "num_res_blocks"):
        value = settings.get(name)
        if isinstance(value, list | tuple) and all(type(each) is int for each in value):
            changes[name] = type(value)(min(each, least) for each in value)
        elif type(value) is int:
            changes[name] = min(value, least - 1)
    if changes:
        for name, value in _IN_FEW_LAYERS.items():
            changes |= {name: value} if settings.get(name) else {}
    return changes


def _token(value: Any) -> Any:
    """Special tokens stay apart from each other, and from the ordinary ones below 128."""
    if isinstance(value, list):
        return [_token(each) for each in value]
    return 128 + value % 251 if type(value) is int and value >= VOCABULARY else value


def thin(settings: Settings) -> dict[str, Any]:
    """Shrinks what nothing else is tied to: the vocabulary, the experts and the inner widths."""
    changes: dict[str, Any] = {}
    for pattern, most in (
        (re.compile(r".*vocab_size(_per_layer_input)?"), VOCABULARY),
        (_EXPERTS, _MOST_EXPERTS),
        (_CHOSEN, 2),
        (_INNER, _MOST_WIDTH),
        (re.compile(r"n_group"), 2),
        (re.compile(r"topk_group"), 1),
    ):
        changes |= {name: most for name, size in _numbers(settings, pattern).items() if size > most}
    changes |= {name: _token(value) for name, value in settings.items() if _TOKEN.fullmatch(name)}
    size, patch = settings.get("image_size"), settings.get("patch_size")
    if type(size) is int and type(patch) is int and patch >= 8 and "window_size" not in settings:
        changes["image_size"] = min(size, 4 * patch)
    return changes
