"""Runs the scheduler's plans.

A step is a few replayed graphs, and reads nothing back: the model's body for the next size above
its count of tokens, and then the sampler's. A token that the previous step chose is taken from
where that left it on the device. So the host can prepare a step while the one before runs.
"""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import LogprobsTensors

from torch_tpu._serving.stages import Stage, fitting, sizes_up_to
from torch_tpu._vllm import attention
from torch_tpu._vllm.outputs import Choice, Output, Scores
from torch_tpu._vllm.requests import Request, Requests
from torch_tpu._vllm.sampler import Row, Sampler


class Runner:
    def __init__(self, config: Any, model: Any, cache: Any) -> None:
        self._config, self._model = config, model
        self._layers = config.compilation_config.static_forward_context
        self._page_sizes = [group.kv_cache_spec.block_size for group in cache.kv_cache_groups]
        self._group_of = self._allocate_pages(cache)
        self.requests = Requests(config.model_config.seed or 0)
        self.latest = Output([])
        self._plan: Any = None

        tokens, requests = (
            config.scheduler_config.max_num_batched_tokens,
            config.scheduler_config.max_num_seqs,
        )
        self._bodies = {}
        longest = config.model_config.max_model_len + config.num_speculative_tokens
        for size in sizes_up_to(tokens):
            count, groups = min(size, requests), len(self._page_sizes)
            shapes = {"tokens": (size,), "positions": (size,), "slots": (groups, size)}
            shapes |= {"ends": (count,), "lengths": (count,)}
            shapes["tables"] = groups, count, -(-longest // min(self._page_sizes))
            self._bodies[size] = Stage(self._body, shapes)
            self._bodies[size].host["slots"][:] = -1
        self._hidden = torch.zeros(
            tokens,
            config.model_config.get_hidden_size(),
            dtype=config.model_config.dtype,
            device="tpu",
        )
        self._sampler = Sampler(config, model, self._hidden)

    @property
    def stages(self) -> list[Stage]:
        return [*self._bodies.values(), *self._sampler.stages]

    def _allocate_pages(self, cache: Any) -> dict[str, int]:
        """The scheduler gives each page to one group, so the nth layers of all share a tensor."""
        shared: dict[Any, Tensor] = {}
        group_of = {}
        for number, group in enumerate(cache.kv_cache_groups):
            for place, name in enumerate(group.layer_names):
                layer = self._layers[name]
                if layer.head_size_v != layer.head_size:
                    raise ValueError('vLLM on "tpu" needs keys and values of the same size')
                pages = attention.new_pages(layer, cache.num_blocks, self._page_sizes[number])
                layer.kv_cache = shared.setdefault((place, pages.shape, pages.dtype), pages)
                group_of[name] = number
        for name, layer in self._layers.items():
            if source := getattr(layer, "kv_sharing_target_layer_name", None):
                layer.kv_cache, group_of[name] = self._layers[source].kv_cache, group_of[source]
        return group_of

    def _body(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        ends: Tensor,
        lengths: Tensor,
        tables: Tensor,
    ) -> None:
        tokens = torch.where(tokens < 0, self._sampler.tokens[(~tokens).clamp(min=0)], tokens)
        batches = [attention.Batch(x, ends, lengths, y) for x, y in zip(tables, slots, strict=True)]
        metadata = {name: batches[group] for name, group in self._group_of.items()}
        with set_forward_context(metadata, self._config, num_tokens=len(tokens)):
            self._hidden[: len(tokens)] = self._model(input_ids=tokens, positions=positions)

    def _scheduled(self) -> list[tuple[Request, int, list[int]]]:
        """Each request with its count of tokens, of which the last are its drafts."""
        drafts = self._plan.scheduled_spec_decode_tokens
        counts = self._plan.num_scheduled_tokens.items()
        return [(self.requests[name], count, drafts.get(name, [])) for name, count in counts]

    def run_body(self, plan: Any) -> None:
        self._plan = plan
        scheduled, total = self._scheduled(), plan.total_num_scheduled_tokens
        stage = self._bodies[fitting(self._bodies, total)]
        tokens, positions, slots, ends, lengths, tables = stage.host.values()
        tokens[:], positions[:], slots[:], ends[:] = 0, 0, -1, 0
        end = 0
        for i, (request, count, drafts) in enumerate(scheduled):
            start, end, length = end, end + count, request.computed + count
            tokens[start:end] = request.tokens[request.computed : length - len(drafts)] + drafts
            ends[i], lengths[i] = end, length
            for table, pages in zip(tables, request.pages, strict=True):
                table[i, : len(pages)] = pages
        owner = np.repeat(np.arange(len(scheduled)), [count for _, count, _ in scheduled])
        positions[:total] = np.arange(total) + (lengths - ends)[owner]
        for table, slot, size in zip(tables, slots, self._page_sizes, strict=True):
            page, token = np.divmod(positions[:total], size)
            slot[:total] = table[owner, page] * size + token
        stage.run()

    def _score_prompt(self, request: Request, start: int, count: int, output: Output) -> None:
        """The hidden state of a token scores the one after it."""
        assert request.prompt_scores is not None
        width = self._sampler.width(request.params.prompt_logprobs)
        following = request.tokens[request.computed + 1 : request.prompt_length][:count]
        for done in range(0, len(following), self._sampler.most_rows):
            part = following[done : done + self._sampler.most_rows]
            self._sampler.compute_logits(range(start + done, start + done + len(part)))
            request.prompt_scores.append(Scores(self._sampler.rank(part), len(part), width))
        if request.computed + count >= request.prompt_length:
            nothing = Scores(list(LogprobsTensors.empty_cpu(0, width)[:3]), 0, width)
            output.prompt_scores[request.name] = [nothing, *request.prompt_scores]
            request.prompt_scores = None

    def sample(self, grammar: Any) -> Output:
        scheduled = self._scheduled()
        masks = {}
        if grammar is not None:
            bits, drafts_of = iter(grammar.grammar_bitmask), self._plan.scheduled_spec_decode_tokens
            for name in grammar.structured_output_request_ids:
                masks[name] = list(itertools.islice(bits, 1 + len(drafts_of.get(name, ()))))
        if any(request.params.bad_words_token_ids for request, _, _ in scheduled):
            self.latest.get_output()

        output, end = Output([request.name for request, _, _ in scheduled]), 0
        rows: list[Row] = []
        for request, count, drafts in scheduled:
            end, known = end + count, len(request.tokens)
            if request.prompt_scores is not None:
                self._score_prompt(request, end - count, count, output)
            if request.computed + count < known:
                continue
            output.choices.append(Choice(request.name, len(rows), drafts, request.tokens, known))
            allowed = masks.get(request.name, [None] * (1 + len(drafts)))
            first = end - len(allowed)
            rows += [Row(request, first + i, known + i, mask) for i, mask in enumerate(allowed)]
        if rows:
            output.tokens = self._sampler.choose(rows)
            wanted = {row.request.params.logprobs for row in rows} - {None}
            if wanted:
                width = max(map(self._sampler.width, wanted))
                output.scores = Scores(self._sampler.rank([-1] * len(rows)), len(rows), width)
        for choice in output.choices:
            choice.tokens.append(~choice.first_row)
        self.latest = output
        return output
