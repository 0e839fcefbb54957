"""Sends continuous batching on "tpu" through _serving/batching.py."""

import functools
from typing import Any

import torch


@functools.cache
def _batching() -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    from torch_tpu._serving import batching

    for name in ("sdpa", "paged|eager", *(f"flash_attention_{n}" for n in (2, 3, 4))):
        ALL_ATTENTION_FUNCTIONS[name] = batching.redirected(ALL_ATTENTION_FUNCTIONS[name])
    return batching


def _is_ours(x: object) -> bool:
    return type(x).__module__ == "torch_tpu._serving.batching"


def adapt(module: Any) -> None:
    manager, processor = module.ContinuousBatchingManager, module.ContinuousBatchProcessor
    find_layers, new_cache = module.hook_cached_tensor_meta, module.PagedAttentionCache
    new_steps, count_sectors = (
        module.ContinuousBatchingIOs,
        manager._run_probe_and_infer_num_sectors,
    )
    run, warm_up = processor._generation_step, processor.warmup

    switch = manager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def never_to_flash(self: Any, model: Any, auto_switch_to_flash: bool = True) -> None:
        """It would look on the Hub for a kernel, which is for other devices."""
        switch(self, model, auto_switch_to_flash and model.device.type != "tpu")

    def find_our_layers(model: Any, num_tokens: int) -> Any:
        is_on_device = model.device.type == "tpu"
        plain = _batching().find_plain_layers(model, num_tokens) if is_on_device else None
        return plain or find_layers(model, num_tokens)

    def count_our_sectors(self: Any, layers: Any) -> Any:
        if not _is_ours(layers):
            return count_sectors(self, layers)
        return _batching().count_sectors(self.model, layers, self.continuous_batching_config)

    def new_cache_of_ours(**given: Any) -> Any:
        if not _is_ours(given["cached_tensor_meta"]):
            return new_cache(**given)
        config = given["continuous_batching_config"]
        config.use_async_batching, config.use_cuda_graph = False, (False, False)
        config.varlen_compile_config = config.decode_compile_config = None
        return _batching().Cache(**given)

    def new_steps_of_ours(**given: Any) -> Any:
        return (_batching().Steps if _is_ours(given["cache"]) else new_steps)(**given)

    def instead_of(usual: Any, name: str) -> Any:
        @functools.wraps(usual)
        def method(self: Any, model: Any) -> Any:
            if not _is_ours(self.inputs_and_outputs):
                return usual(self, model)
            with torch.no_grad(), torch.accelerator.device_index(model.device.index):
                return getattr(self.inputs_and_outputs, name)(model, self.model_runner)

        return method

    manager.switch_to_cb_friendly_attn = never_to_flash
    module.hook_cached_tensor_meta = find_our_layers
    module.PagedAttentionCache, module.ContinuousBatchingIOs = new_cache_of_ours, new_steps_of_ours
    manager._run_probe_and_infer_num_sectors = count_our_sectors
    processor._generation_step = instead_of(run, "run")
    processor.warmup = instead_of(warm_up, "warm_up")
