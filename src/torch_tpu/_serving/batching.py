"""Transformers' continuous batching, as replayed graphs with paged attention.

Its manager, scheduler and allocators stay. This replaces what makes the tensors of a step, which
there are written slice by slice on the device, and the attention that follows a write to the cache.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation.continuous_batching import cache as caches

from torch_tpu import _C
from torch_tpu._api.paged_attention import attend_to_pages, write_tokens
from torch_tpu._decoding import obstacles
from torch_tpu._serving.memory import cache_bytes
from torch_tpu._serving.stages import Stage, compile_stages, fitting, sizes_up_to

# Steps of up to this many tokens are compiled by the warm-up.
_WARM_TOKENS = 256
# The logits of this many rows cost little beside the layers, so no program is made for fewer.
_FEW_ROWS = 64

_thread = threading.local()


@contextlib.contextmanager
def _attending_with(attend: Callable[..., Tensor]) -> Iterator[None]:
    _thread.attend = attend
    try:
        yield
    finally:
        _thread.attend = None


def redirected(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an attention function of Transformers."""

    @functools.wraps(usual)
    def attention(
        module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
    ) -> Any:
        if torch.compiler.is_compiling() or (attend := getattr(_thread, "attend", None)) is None:
            return usual(module, query, key, value, *rest, **options)
        return attend(module, query, key, value, options), None

    return attention


class PlainLayers(dict[int, Any]):
    """The shapes of the keys and values of a model whose attention can be paged."""


def find_plain_layers(model: Any, tokens: int) -> PlainLayers | None:
    """Every layer has to attend, with no bias, to just what it has given to the cache."""
    given: list[tuple[Tensor, Tensor]] = []
    is_plain: list[bool] = []

    class Probe(caches.HookedDummyCache):
        def update(self, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
            given.append((key, value))
            return super().update(key, value, *rest, **named)

    def attend(_: Any, query: Tensor, key: Tensor, value: Tensor, options: Any) -> Tensor:
        is_own = len(given) == len(is_plain) + 1 and given[-1][0] is key and given[-1][1] is value
        is_plain.append(is_own and options.get("position_bias") is None)
        return query.new_zeros(1, tokens, query.shape[1], value.shape[3])

    positions = torch.arange(tokens, device=model.device)[None]
    # Captured and then dropped, it compiles nothing.
    _C.Step.begin()
    try:
        with torch.no_grad(), _attending_with(attend):
            model(input_ids=positions * 0, position_ids=positions, cache=(probe := Probe()))
        types = {(x.shape, x.device) for pair in given for x in pair}
        is_paged = len(types) == 1 and len(is_plain) == len(given) and all(is_plain)
    finally:
        given.clear()
        _C.Step.abandon()
    return PlainLayers(probe.hooked) if is_paged else None


def count_sectors(model: Any, layers: PlainLayers, config: Any) -> int:
    text = model.config.get_text_config()
    shape, dtype, _ = next(iter(layers.values()))[0]
    page = 2 * shape[1] * shape[3] * dtype.itemsize * config.page_size
    groups = [len(group) for group in caches.group_layers_by_attn_type(text).values()]
    sector = math.lcm(*(page * count for count in groups), 128)
    longest = (_pages_of_a_request(text, config) + 1) * page * len(layers) + len(groups) * sector
    elements = 4 * config.max_requests_per_batch * text.vocab_size
    elements += 32 * config.max_batch_tokens * text.hidden_size
    room = cache_bytes(
        model,
        config.max_memory_percent,
        scratch=4 * elements + 2 * sector,
        least=longest,
        most=config.max_requests_per_batch * longest,
    )
    if room < sector:
        raise MemoryError("No memory is left for the cache. Lower max_batch_tokens")
    return int(room // sector)


def _pages_of_a_request(text: Any, config: Any) -> int:
    return int(-(-getattr(text, "max_position_embeddings", 2048) // config.page_size))


class _Sliding(caches.FullAttentionCacheAllocator):
    """Keeps every page. Transformers' ring is overwritten by a prompt that has yet to read it."""

    layer_type = caches.SLIDING_ATTENTION


class Cache(caches.PagedAttentionCache):
    def __init__(self, *, cached_tensor_meta: PlainLayers, **rest: Any) -> None:
        super().__init__(cached_tensor_meta=cached_tensor_meta, **rest)
        one = next(iter(self.cache_allocators.values()))
        features = one.num_key_value_heads * one.head_dim
        # Writing all of it gives the device's value this type, so that no step has to convert it.
        self.pages = self.cache_tensor.view(self.dtype).view(-1, 2, one.tokens_per_page, features)
        self.pages.zero_()
        self.layer = 0

    def _create_allocator(
        self, config: Any, kind: str, index: int, layers: Any, shapes: Any
    ) -> Any:
        allocator = _Sliding if kind == _Sliding.layer_type else caches.FullAttentionCacheAllocator
        return allocator(
            index,
            self.config,
            shapes,
            self.dtype,
            config.page_size,
            layers,
            config.allow_block_sharing,
        )

    def _infer_read_cache_limit(self) -> None:
        return None

    def update(self, key: Tensor, value: Tensor, layer_idx: int, kwargs: Any = None) -> Any:
        self.layer = layer_idx
        return key, value


class Steps:
    """Stands for Transformers' ContinuousBatchingIOs."""

    compute_stream = None

    def __init__(
        self, cache: Cache, continuous_batching_config: Any, logit_processor: Any, **_: Any
    ) -> None:
        self._cache, self._config = cache, continuous_batching_config
        self._processors = logit_processor
        self._defaults = torch.empty(logit_processor.tensors_required, 1, dtype=torch.int32)
        logit_processor.fill_defaults(self._defaults)
        self._sizes = sizes_up_to(cache.max_batch_tokens)
        self._sizes = [
            n for n in self._sizes if n > _WARM_TOKENS or n.bit_count() == 1 or n == self._sizes[-1]
        ]
        self._width = _pages_of_a_request(cache.config, self._config)
        self._stages: dict[tuple[int, int, int], Stage] = {}
        self._can_capture = True
        self.reset()

    def reset(self) -> None:
        self.requests_in_batch: list[Any] = []
        self._outputs = torch.zeros(2, 0, dtype=torch.int32)

    def clear_graphs(self) -> None:
        """Ours hold no addresses."""

    def carry_over_tokens(self, *_: Any) -> None:
        """The host knows every token."""

    def get_model_kwargs(self) -> dict[str, Any]:
        return {}

    def prepare_batch_tensors(self, requests_in_batch: list[Any], **_: Any) -> None:
        self.requests_in_batch = requests_in_batch

    def prepare_batch_update(self) -> tuple[list[Any], list[int], list[float] | None]:
        tokens, scores = self._outputs
        given = scores.view(torch.float32).tolist() if self._config.return_logprobs else None
        return self.requests_in_batch, tokens.tolist(), given

    def _step(self, model: Any, runner: Any, **given: Tensor) -> Tensor:
        cache = self._cache

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, options: Any) -> Tensor:
            # A block of an allocator has a page for each of its layers.
            allocator = cache.layer_to_allocator[cache.layer]
            place = allocator.layer_indices.index(cache.layer)
            slots = given["slots"][allocator.index]
            slots = torch.where(slots < 0, slots, slots + place * allocator.tokens_per_page)
            query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
            write_tokens(cache.pages, key, value, slots)
            output: Tensor = attend_to_pages(
                query,
                cache.pages,
                given["tables"][allocator.index] + place,
                given["ends"],
                given["lengths"],
                options.get("s_aux", getattr(module, "sinks", None)),
                options.get("scaling") or query.shape[2] ** -0.5,
                cache.config.sliding_window if isinstance(allocator, _Sliding) else None,
                options.get("softcap"),
            )
            return output[None]

        arguments = {
            "input_ids": given["tokens"][None],
            "position_ids": given["positions"][None],
            "cache": cache,
            "use_cache": False,
            "logits_indices": given["rows"],
            "logits_processor_args": given["settings"],
        }
        if runner.supports_logits_to_keep(model):
            arguments["logits_to_keep"] = given["rows"]
        outputs = given["rows"].new_zeros(2, len(given["rows"]))
        with _attending_with(attend):
            runner._forward_process_and_sample(model, arguments, None, None, outputs)
        return outputs

    def _find(self, model: Any, runner: Any, counts: list[tuple[int, int]]) -> list[Stage]:
        """A stage for each count of tokens and of requests. Those that are new are compiled."""
        found, new = [], []
        for tokens, requests in counts:
            size = fitting(self._sizes, tokens)
            rows = max(fitting(self._sizes, requests), _FEW_ROWS)
            rows = min(rows, size, self._config.max_requests_per_batch)
            if (key := (size, rows, self._width)) not in self._stages:
                groups = len(self._cache.cache_allocators)
                shapes = {"tokens": (size,), "positions": (size,), "slots": (groups, size)}
                shapes |= {"ends": (rows,), "lengths": (rows,), "rows": (rows,)}
                shapes |= {
                    "tables": (groups, rows, self._width),
                    "settings": (len(self._defaults), rows),
                }
                step = functools.partial(self._step, model, runner)
                new.append(self._stages.setdefault(key, Stage(step, shapes)))
                self._clear(new[-1])
            found.append(self._stages[key])
        if new and self._can_capture and not obstacles.of_model(model, list(model.modules())):
            try:
                list(compile_stages(new))
            except RuntimeError:
                # Its Python reads values. Any other error comes again when the step is run.
                self._can_capture = False
        return found

    def _clear(self, stage: Stage) -> None:
        for name, array in stage.host.items():
            array[:] = self._defaults if name == "settings" else -1 if name == "slots" else 0

    def warm_up(self, model: Any, runner: Any) -> None:
        self._find(model, runner, [(n, 1) for n in self._sizes if n <= _WARM_TOKENS])

    def run(self, model: Any, runner: Any) -> None:
        batch, size = self.requests_in_batch, self._config.page_size
        counts = [each.query_length for each in batch]
        while self._width * size < max(x.state.position_offset + x.query_length for x in batch):
            self._width *= 2
        [stage] = self._find(model, runner, [(sum(counts), len(batch))])
        self._clear(stage)
        tokens, positions, slots, ends, lengths, rows, tables, settings = stage.host.values()
        allocators = self._cache.cache_allocators.values()
        end, wanted = 0, []
        for i, each in enumerate(batch):
            state, start, end = each.state, end, end + each.query_length
            state.position_offset += each.query_length
            tokens[start:end], ends[i], lengths[i] = (
                state.tokens_to_process,
                end,
                state.position_offset,
            )
            for table, allocator in zip(tables, allocators, strict=True):
                blocks = allocator.block_table[state.request_id][: self._width]
                table[i, : len(blocks)] = np.multiply(blocks, allocator.pages_per_block)
            if each.has_new_token:
                wanted.append(end - 1)
        rows[: len(wanted)] = wanted
        owner = np.repeat(np.arange(len(batch)), counts)
        positions[:end] = np.arange(end) + (lengths - ends)[owner]
        page, token = np.divmod(positions[:end], size)
        slots[:, :end] = tables[:, owner, page] * size + token
        self._processors.prepare_tensor_args(batch, torch.from_numpy(settings))
        self._outputs = stage.run().cpu()[:, : len(wanted)]
