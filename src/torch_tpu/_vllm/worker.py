"""The process that holds one device, as vLLM's executors call it."""

import copy
import time
from typing import Any

import numpy as np
import torch
from tqdm import tqdm
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from torch_tpu import _C
from torch_tpu._serving.memory import cache_bytes
from torch_tpu._serving.stages import compile_stages
from torch_tpu._vllm import experts
from torch_tpu._vllm.runner import Runner

logger = init_logger("vllm.tpu")


def _move_to_the_device(model: torch.nn.Module) -> None:
    """Unlike `to`, this keeps ties, and finds tensors that are plain attributes."""
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        own: list[Any] = [module._parameters, module._buffers, vars(module)]
        for holder in [*own, getattr(getattr(module, "impl", None), "__dict__", {})]:
            for name, x in list(holder.items()):
                if isinstance(x, torch.Tensor) and x.is_cpu and not name.endswith("_cpu"):
                    if x not in moved:
                        moved[x] = x.detach().to("tpu")
                        if isinstance(x, torch.nn.Parameter):
                            moved[x] = torch.nn.Parameter(moved[x], requires_grad=False)
                    holder[name] = moved[x]


class Worker(WorkerBase):
    def init_device(self) -> None:
        parallel = self.parallel_config
        distributed.init_distributed_environment(
            parallel.world_size,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            "tpu_dist",
        )
        distributed.ensure_model_parallel_initialized(parallel.tensor_parallel_size, 1)
        self.device = torch.device("tpu")
        set_random_seed(self.model_config.seed)
        experts.register()
        if self.vllm_config.quant_config is not None:
            from torch_tpu._vllm import quantization

            quantization.register()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        # vLLM copies a checkpoint into its weights piece by piece, and each would be a program.
        loading = copy.copy(self.load_config)
        loading.device = "cpu"
        if load_dummy_weights:
            loading.load_format = "dummy"
        self.vllm_config.load_config = loading
        with set_current_vllm_config(self.vllm_config):
            self._model: torch.nn.Module = get_model(vllm_config=self.vllm_config)
        _move_to_the_device(self._model)
        self._proposer = None
        if self.speculative_config is not None:
            from vllm.v1.spec_decode.ngram_proposer import NgramProposer

            self._proposer = NgramProposer(self.vllm_config)

    def get_model(self) -> torch.nn.Module:
        return self._model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return {
            name: layer.get_kv_cache_spec(self.vllm_config)
            for name, layer in self.compilation_config.static_forward_context.items()
            if isinstance(layer, AttentionLayerBase) and layer.kv_sharing_target_layer_name is None
        }

    def determine_available_memory(self) -> int:
        if given := self.cache_config.kv_cache_memory_bytes:
            return int(given)
        specs, scheduler = self.get_kv_cache_spec().values(), self.scheduler_config
        pages = -(-self.model_config.max_model_len // self.cache_config.block_size) + 1
        longest = pages * sum(spec.page_size_bytes for spec in specs)
        rows = scheduler.max_num_seqs * (1 + self.vllm_config.num_speculative_tokens)
        # A few float32 copies of the logits, and of a layer's widest activations.
        elements = 8 * rows * self.vocab_size
        elements += 32 * scheduler.max_num_batched_tokens * self.model_config.get_hidden_size()
        return cache_bytes(
            self._model,
            self.cache_config.gpu_memory_utilization,
            scratch=4 * elements,
            least=2 * longest,
            most=(scheduler.max_num_seqs + 1) * longest,
        )

    def update_max_model_len(self, length: int) -> None:
        self.model_config.max_model_len = length

    @torch.no_grad()
    def initialize_from_config(self, cache: Any) -> None:
        self._runner = Runner(self.vllm_config, self._model, cache)

    @torch.no_grad()
    def compile_or_warm_up_model(self) -> Any:
        start, stages = time.perf_counter(), self._runner.stages
        with set_current_vllm_config(self.vllm_config):
            ready = compile_stages(stages)
            for _ in tqdm(ready, "Warming up", len(stages), disable=self.rank > 0, unit="program"):
                pass
        # The ranks agree on a program with collectives when they first run it.
        for stage in stages if self.parallel_config.world_size > 1 else ():
            stage.run()
        torch.accelerator.synchronize()
        counts = self.metrics()
        logger.info(
            "Warmed up with %d compilations, and %d programs from the disk cache",
            counts["compilations"],
            counts["cache_hits_disk"],
        )
        return CompilationTimes(time.perf_counter() - start, 0.0)

    def metrics(self) -> dict[str, float]:
        """Those of torch.tpu.metrics(), for `collective_rpc("metrics")`."""
        return _C.metrics()

    @torch.no_grad()
    def execute_model(self, scheduler_output: Any) -> Any:
        self._runner.requests.follow(scheduler_output)
        if scheduler_output.kv_cache_block_copies:
            raise NotImplementedError('vLLM on "tpu" cannot share a part of a page')
        if scheduler_output.total_num_scheduled_tokens == 0:
            return EMPTY_MODEL_RUNNER_OUTPUT
        return self._runner.run_body(scheduler_output)

    @torch.no_grad()
    def sample_tokens(self, grammar_output: Any) -> Any:
        # vLLM asks one rank alone for its output, and the others need their tokens too.
        before, output = self._runner.latest, self._runner.sample(grammar_output)
        before.get_output()
        return output if self.scheduler_config.async_scheduling else output.get_output()

    def take_draft_token_ids(self) -> Any:
        """A request whose next token depends on those before it, beyond the model, gets none."""
        assert self._proposer is not None
        drafts = {}
        for choice in self._runner.latest.choices:
            request = self._runner.requests[choice.name]
            if not (request.has_history or request.bars_tokens):
                tokens = np.array([request.tokens], dtype=np.int32)
                lengths = np.array([tokens.size], dtype=np.int32)
                [drafts[choice.name]] = self._proposer.propose(
                    self.vllm_config.num_speculative_tokens, [[0]], lengths, tokens
                )
        return DraftTokenIds(list(drafts), list(drafts.values()))

    def reset_encoder_cache(self) -> None:
        """There is none."""
