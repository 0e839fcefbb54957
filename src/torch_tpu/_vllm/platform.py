"""What vLLM asks of a platform. This also runs in the server, which must not take the chips."""

import functools
from typing import Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from torch_tpu import _C
from torch_tpu._api import device, memory, random

# Without chips the device is a few cores, for which longer steps only hold up the other requests.
_HOST_TOKENS, _HOST_REQUESTS = 256, 64
# A chip fetches each page by itself, and short ones would not keep its memory busy.
_CHIP_PAGE = 128

_MISSING_PARAMETERS = (
    "logprob_token_ids",
    "prompt_logprob_token_ids",
    "thinking_token_budget",
    "trace_decode_token_ids",
)


def _missing_features(config: Any) -> list[str]:
    model, parallel, speculation = (
        config.model_config,
        config.parallel_config,
        config.speculative_config,
    )
    is_asked_for = {
        "LoRA": config.lora_config is not None,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
        "data parallelism": parallel.data_parallel_size > 1,
        "the transfer of caches": config.kv_transfer_config is not None,
        "speculation other than by n-grams": speculation and speculation.method != "ngram",
        "models that pool": model.runner_type != "generate",
        "images, video or sound (try --language-model-only)": model.is_multimodal_model
        and not model.multimodal_config.language_model_only,
        "prompts given as embeddings": model.enable_prompt_embeds,
        "models with an encoder": model.is_encoder_decoder,
        "state-space layers": model.is_hybrid or model.is_attention_free,
        "latent attention": model.use_mla,
        "custom logits processors": model.logits_processors,
        "log-probabilities after processing": not model.logprobs_mode.startswith("raw"),
    }
    return [feature for feature, is_there in is_asked_for.items() if is_there]


@functools.cache
def _use_small_steps_by_default() -> None:
    """vLLM fills in these defaults before a platform sees the configuration."""
    from vllm.engine.arg_utils import EngineArgs

    usual = EngineArgs.get_batch_defaults

    def defaults(world_size: int) -> tuple[dict[Any, int], dict[Any, int]]:
        tokens, requests = usual(world_size)
        return dict.fromkeys(tokens, _HOST_TOKENS), dict.fromkeys(requests, _HOST_REQUESTS)

    EngineArgs.get_batch_defaults = staticmethod(defaults)


class TpuPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "tpu"
    dispatch_key = "PrivateUse1"
    dist_backend = "tpu_dist"
    # A step is captured whole, so vLLM's compiled helpers have nothing to gain.
    simple_compile_backend = "eager"

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if not _C.find_chips():
            _use_small_steps_by_default()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
        compilation.custom_ops, compilation.ir_enable_torch_wrap = ["none"], False
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.Worker"
        if vllm_config.model_config and (missing := _missing_features(vllm_config)):
            raise ValueError(f'vLLM on "tpu" does not support {", or ".join(missing)}')

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        cache = vllm_config.cache_config
        if not cache.user_specified_block_size and _C.find_chips():
            cache.block_size = _CHIP_PAGE

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm.exceptions import VLLMValidationError

        for name in _MISSING_PARAMETERS:
            if getattr(params, name, None) is not None:
                raise VLLMValidationError(f'{name} is not supported on "tpu"', parameter=name)

    @classmethod
    def get_attn_backend_cls(cls, *_: Any, **__: Any) -> str:
        return f"{__package__}.attention.Backend"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's own are for CUDA."""

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        """All of vLLM's are."""

    @classmethod
    def set_device(cls, index: torch.device) -> None:
        device.set_device(index)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        random.manual_seed_all(seed)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        chips = _C.find_chips()
        return f"TPU {chips[0][0]}" if chips else "tpu"

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return memory.memory_allocated(device)
