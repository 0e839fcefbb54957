"""torchtitan's debug recipes, with what test_torchtitan.py asks for in the variable RECIPE."""

import json
import os

from torchtitan.components.checkpointer.dcp import CheckpointManager
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import ContextParallelTransform, apply_transforms
from torchtitan.models.common import attention
from torchtitan.models.common.attention import cp_attention, cp_mla
from torchtitan_recipes.tests.models import deepseek_v3, llama3

ACROSS_THE_CONTEXT = {
    attention.FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention,
    attention.VarlenInnerAttention: cp_attention.UlyssesVarlenInnerAttention,
    attention.MLAAttention: cp_mla.AllGatherKVMLAFlexAttention,
}
RECIPES = {"llama": llama3.llama3_debugmodel, "experts": deepseek_v3.deepseek_v3_debugmodel}


def recipe():
    asked = json.loads(os.environ["RECIPE"])
    # A recipe refuses this degree until its attention has been transformed.
    context = asked["parallelism"].pop("context_parallel_degree", 1)
    parallelism = ParallelismConfig(**asked["parallelism"])
    config = RECIPES[asked["model"]](
        asked["length"], parallelism=parallelism, attn_backend=asked["attention"]
    )
    config.hf_assets_path, config.debug.seed, config.dataloader.shuffle = ".", 0, False
    config.training.steps, config.training.mixed_precision_param = asked["steps"], "float32"
    config.training.disable_cuda_graphs = True
    # Each rank's microbatch is two rows, so that a step computes the same however it is shared.
    config.training.num_tokens_per_microbatch_per_dp_rank = 2 * asked["length"]
    config.training.num_tokens_per_train_step = 4 * asked["length"]
    config.comm.train_timeout_seconds = 600
    if not asked["compiled"]:
        config.model.local_compile_regions = []
    config.create_seed_checkpoint = "start" not in asked
    config.checkpointer = CheckpointManager.Config(
        initial_load_path=asked.get("start"), load_only="start" in asked
    )
    if context == 1:
        return config
    config.parallelism.context_parallel_degree = context
    transform = ContextParallelTransform(inner_attention_map=ACROSS_THE_CONTEXT)
    return apply_transforms(config, [transform])
