"""Every change that we make to torch or to another library."""

from collections.abc import Mapping
from typing import NamedTuple


class Patch(NamedTuple):
    module: str
    # The oldest and the newest version of the library that it is for.
    versions: tuple[str, str]
    # What goes wrong without it. The warning repeats this.
    reason: str
    # Makes the change, given the module. It lies in this package, and is imported only then.
    function: str
    # Under tests/.
    test: str
    # The attributes of the module that it uses.
    needs: tuple[str, ...] = ()
    # Those that it calls with a fixed number of arguments, `self` included.
    calls: Mapping[str, int] = {}
    # Older versions lack the feature, so there nothing is lost and nothing is said.
    is_new: bool = False
    # The same holds for newer versions.
    is_retired: bool = False
    # The module whose import turns it on.
    wanted_by: str = "torch"

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]


_TORCH = ("2.11.0", "2.16.0")
_ACCELERATE = ("1.16.0", "1.16.0")
_TRANSFORMERS = ("5.27.1", "5.27.1")

PATCHES = (
    Patch(
        module="torch",
        versions=_TORCH,
        reason='Given no backend, torch.compile sends graphs on "tpu" to Inductor, which generates '
        "code for another backend's runtime.",
        function="torch.compiler:take_over_from_inductor",
        test="compile/test_compiled_functions.py::test_the_default_backend_comes_here",
        calls={"_TorchCompileInductorWrapper.__call__": 3},
    ),
    Patch(
        module="torch._dynamo.symbolic_convert",
        versions=_TORCH,
        reason="With fullgraph=True, Dynamo refuses recurrent layers and a call of backward().",
        function="torch.compiler:trace_whole_steps",
        test="compile/test_whole_graphs.py::test_a_backward_pass_inside_the_function",
        needs=("config.allow_rnn", "config.trace_autograd_ops"),
        calls={"InstructionTranslator.run": 1},
    ),
    Patch(
        module="torch._meta_registrations",
        versions=_TORCH,
        reason="Tracing _grouped_mm demands the dtypes and the alignment of its CUDA kernel.",
        function="torch.compiler:trace_grouped_mm_in_any_dtype",
        test="ops/test_ragged.py::test_compiled_in_float32",
        needs=("_meta_grouped_mm_common",),
        calls={"_create_grouped_mm_output_tensor": 4},
    ),
    Patch(
        module="torch.nn.attention.flex_attention",
        versions=_TORCH,
        reason="flex_attention refuses devices that it does not list, and has no kernel for ours.",
        function="torch.compiler:allow_flex_attention",
        test="compile/test_flex_attention.py::test_it_matches_with_learned_tensors",
        calls={"_validate_device": 3},
    ),
    Patch(
        module="torch._higher_order_ops",
        versions=_TORCH,
        reason="cond, while_loop, scan and map run from Python, read each condition back, and "
        "fail under autocast.",
        function="torch.compiler:record_control_flow",
        test="compile/test_control_flow.py::test_a_call_is_one_execution_and_reads_nothing",
        needs=("cond", "while_loop", "scan", "map"),
    ),
    Patch(
        module="torch._higher_order_ops",
        versions=_TORCH,
        reason="associative_scan refuses its default mode on devices that it does not list.",
        function="torch.compiler:allow_pointwise_scans",
        test="compile/test_control_flow.py::test_associative_scan",
        calls={"associative_scan": 5},
    ),
    Patch(
        module="torch.nested._internal.ops",
        versions=_TORCH,
        reason="Attention over jagged tensors finds no kernel but CUDA's, and fails.",
        function="torch.attention:attend_to_jagged_tensors",
        test="ops/test_jagged.py::test_attention",
        calls={"jagged_scaled_dot_product_attention": 8},
    ),
    Patch(
        module="torch.nn.attention.varlen",
        versions=("2.13.0", _TORCH[1]),
        reason="varlen_attn_out calls an op that only CUDA has.",
        function="torch.attention:add_varlen_out",
        test="ops/test_attention.py::test_packed_keys_may_lie_in_pages",
        needs=("_varlen_attn", "_varlen_attn_out"),
        is_new=True,
    ),
    Patch(
        module="torch.nn",
        versions=("2.13.0", _TORCH[1]),
        reason="A chunked linear_cross_entropy sums in bfloat16 on devices that it does not list.",
        function="torch.precision:accumulate_losses_in_float32",
        test="patches/test_torch.py::test_a_chunked_loss_takes_the_cpus_precision",
        needs=("LinearCrossEntropyOptions._adjust",),
        is_new=True,
    ),
    Patch(
        module="torch.distributed.distributed_c10d",
        versions=_TORCH,
        reason="A process group gets a backend for the accelerator alone, and refuses CPU tensors.",
        function="torch.distributed:serve_cpu_tensors_too",
        test="patches/test_torch.py::test_our_groups_serve_cpu_tensors_too",
        needs=("Backend.UNDEFINED",),
        calls={"BackendConfig.__init__": 2},
    ),
    Patch(
        module="torch.distributed.distributed_c10d",
        versions=_TORCH,
        reason='Once any backend is registered, a group such as "cpu:gloo" has no default one.',
        function="torch.distributed:keep_a_default_backend",
        test="patches/test_torch.py::test_a_group_named_by_device_has_a_default_backend",
        needs=("_new_process_group_helper", "_world", "ProcessGroup._set_default_backend"),
    ),
    Patch(
        module="torch.distributed.distributed_c10d",
        versions=_TORCH,
        reason="torchrun keeps its store over a restart, so ranks may read dead ones' addresses.",
        function="torch.distributed:ignore_earlier_attempts",
        test="collectives/test_preemption.py::test_a_restarted_job_goes_on_as_if_never_stopped",
        needs=("PrefixStore",),
        calls={"_new_process_group_helper": 6},
    ),
    Patch(
        module="torch.distributed.pipelining.schedules",
        versions=_TORCH,
        reason="A pipeline sends most messages outside a batch, so the hosts would carry them.",
        function="torch.distributed:batch_messages",
        test="ranks/slices.py::a_pipeline_keeps_to_the_devices",
        needs=("dist",),
        calls={"_batch_p2p": 2},
    ),
    Patch(
        module="torch.distributed.pipelining.stage",
        versions=_TORCH,
        reason="With pipeline_per_edge_p2p, which torchtitan sets, a pipeline demands split_group.",
        function="torch.distributed:share_one_group_between_stages",
        test="collectives/test_torchtitan.py::test_losses_match_one_rank_and_compiling_ends",
        needs=("_PipelineStageBase",),
    ),
    Patch(
        module="torch.distributed.tensor",
        versions=_TORCH,
        reason="DTensor has no rule for the fused attention of other devices than CUDA.",
        function="torch.sharded_attention:shard_attention",
        test="ranks/parallelism.py::attention_on_dtensors",
        needs=("DTensor._op_dispatcher._custom_op_handlers",),
    ),
    Patch(
        module="torch.distributed.tensor.experimental._context_parallel._attention",
        versions=_TORCH,
        reason="context_parallel knows CUDA's fused attention alone.",
        function="torch.sharded_attention:attend_in_a_ring",
        test="ranks/parallelism.py::context_parallel",
        needs=("custom_ops", "_templated_ring_attention", "_templated_ring_attention_backward"),
    ),
    Patch(
        module="torch.storage",
        versions=_TORCH,
        reason="Pickling, and slicing a storage, take its address for memory of the host.",
        function="torch.storages:go_through_the_host",
        test="tensor/test_serialisation.py::test_a_round_trip_keeps_values_views_and_ties",
        needs=(
            "UntypedStorage._write_file",
            "UntypedStorage._set_from_file",
            "UntypedStorage._byteswap",
        ),
    ),
    Patch(
        module="torch.multiprocessing.reductions",
        versions=_TORCH,
        reason="A tensor cannot be sent to another process.",
        function="torch.storages:send_copies",
        test="tensor/test_serialisation.py::test_tensors_travel_between_processes",
        calls={"reduce_storage": 1},
    ),
    Patch(
        module="torch.utils.dlpack",
        versions=_TORCH,
        reason="DLPack refuses the device, and its capsules lead nowhere.",
        function="torch.storages:exchange_through_dlpack",
        test="tensor/test_serialisation.py::test_dlpack_shares_memory_or_copies_to_the_host",
        needs=("DLDeviceType.kDLExtDev", "to_dlpack"),
    ),
    Patch(
        module="torch.serialization",
        versions=_TORCH,
        reason="An error that a read raises during torch.save leaves the file cut short.",
        function="torch.saving:protect_checkpoints",
        test="runtime/test_deferred_errors.py::test_an_error_leaves_the_last_checkpoint_whole",
        calls={"save": 2},
    ),
    Patch(
        module="torch.jit",
        versions=(_TORCH[0], "2.15.0"),
        is_retired=True,
        reason="An error that a read raises during torch.jit.save leaves the file cut short.",
        function="torch.saving:protect_programs",
        test="runtime/test_deferred_errors.py::test_an_error_leaves_the_last_checkpoint_whole",
        calls={"save": 2},
    ),
    Patch(
        module="torch.export",
        versions=_TORCH,
        reason="An error that a read raises during torch.export.save leaves the file cut short.",
        function="torch.saving:protect_programs",
        test="runtime/test_deferred_errors.py::test_an_error_leaves_the_last_checkpoint_whole",
        calls={"save": 2},
    ),
    Patch(
        module="torch.distributed.checkpoint.filesystem",
        versions=_TORCH,
        reason="An error that a read raises during a save leaves the shards cut short.",
        function="torch.saving:raise_before_writing_shards",
        test="runtime/test_deferred_errors.py::test_an_error_leaves_the_last_checkpoint_whole",
        calls={"_FileSystemWriter.prepare_local_plan": 2},
    ),
    Patch(
        module="torch._tensor_str",
        versions=_TORCH,
        reason="Printing a tensor compiles programs, and reads its elements one by one.",
        function="torch.printing:print_from_the_host",
        test="patches/test_torch.py::test_printing_reads_once_and_shows_what_the_cpu_does",
        needs=("PRINT_OPTS", "printoptions"),
        calls={"_tensor_str": 2},
    ),
    Patch(
        module="torch.nn.parallel.comm",
        versions=_TORCH,
        reason="DataParallel moves tensors with functions that exist for CUDA alone.",
        function="torch.data_parallel:move_between_devices",
        test="collectives/test_several_devices.py::test_data_parallel_trains_as_one_device_does",
        needs=("broadcast", "broadcast_coalesced", "reduce_add", "scatter", "gather"),
    ),
    Patch(
        module="torch.nn.parallel.data_parallel",
        versions=_TORCH,
        reason="DataParallel takes a model off the CPU, and its threads ignore autocast.",
        function="torch.data_parallel:leave_host_models_alone",
        test="patches/test_host_programs.py::test_data_parallel_leaves_a_model_where_it_is",
        calls={"DataParallel.__init__": 2, "DataParallel.parallel_apply": 4},
    ),
    Patch(
        module="torch.autograd",
        versions=_TORCH,
        reason="Autograd starts a thread for the device, and then refuses to run in a forked "
        "child. And a backward pass does not depend on the checks of its loss.",
        function="torch.host_programs:keep_backward_on_its_thread",
        test="patches/test_host_programs.py::test_a_program_for_the_cpu_never_meets_the_device",
        needs=("_engine_run_backward", "graph._engine_run_backward"),
    ),
    Patch(
        module="torch.nn.attention.flex_attention",
        versions=_TORCH,
        reason="Masks go to the device, even in a program that is on the CPU.",
        function="torch.host_programs:make_masks_where_the_program_is",
        test="patches/test_host_programs.py::test_a_program_for_the_cpu_never_meets_the_device",
        calls={"create_mask": 6, "create_block_mask": 6},
    ),
    Patch(
        module="accelerate.state",
        versions=_ACCELERATE,
        reason='Accelerate has no distributed type for "tpu", and trains one model on each rank.',
        function="libraries.accelerate:adapt_state",
        test="collectives/test_process_groups.py::test_two_ranks",
        needs=("DistributedType.NO", "DistributedType.MULTI_GPU"),
        calls={"PartialState._prepare_backend": 2, "PartialState.set_device": 1},
    ),
    Patch(
        module="accelerate.launchers",
        versions=_ACCELERATE,
        reason='notebook_launcher asks for a distributed type by itself, and "tpu" has none.',
        function="libraries.accelerate:adapt_launchers",
        test="collectives/test_process_groups.py::test_a_notebook_launches_ranks_by_forking",
        calls={"get_current_device_type": 0},
    ),
    Patch(
        module="accelerate.utils.modeling",
        versions=_ACCELERATE,
        reason='device_map="auto" considers the current device alone.',
        function="libraries.accelerate:adapt_modeling",
        test="collectives/test_several_devices.py"
        "::test_device_map_auto_spreads_a_model_over_the_devices",
        calls={"get_max_memory": 1},
    ),
    Patch(
        module="bitsandbytes",
        versions=("0.51.0", "0.51.0"),
        reason="bitsandbytes writes out whole weights, and reads values back in each layer.",
        function="libraries.quantization:adapt_bitsandbytes",
        test="quantized/test_checkpoints.py::test_a_checkpoint_stays_packed_and_matches_its_weights",
        needs=(
            "backends.cpu.ops._optimizer_update_32bit_cpu",
            "backends.cpu.ops._optimizer_update_8bit_blockwise_cpu",
            "supported_torch_devices",
        ),
        calls={"matmul": 6},
    ),
    Patch(
        module="compressed_tensors.compressors",
        versions=("0.17.0", "0.17.0"),
        reason="compressed-tensors expands all weights at the first call.",
        function="libraries.quantization:adapt_compressed_tensors",
        test="quantized/test_checkpoints.py::test_a_checkpoint_stays_packed_and_matches_its_weights",
        calls={
            "ModelCompressor.add_decompress_hook": 2,
            "ModelCompressor.remove_decompression_hook": 2,
        },
    ),
    Patch(
        module="compressed_tensors.quantization.lifecycle.forward",
        versions=("0.17.0", "0.17.0"),
        reason="Each layer that rounds its input uploads the range of its codes and reads it back.",
        function="libraries.quantization:keep_ranges_on_the_host",
        test="quantized/test_checkpoints.py::test_a_checkpoint_stays_packed_and_matches_its_weights",
        needs=("compute_dynamic_scales_and_zp",),
        calls={"calculate_range": 2},
    ),
    Patch(
        module="jax",
        versions=("0.10.2", "0.10.2"),
        reason="JAX takes the chips at its first array, and only one runtime can have a chip.",
        function="libraries.jax:keep_off_the_chips",
        test="pallas/test_jax_op.py::test_a_second_process_compiles_nothing",
        calls={"config.update": 2},
        wanted_by="torch.tpu.pallas",
    ),
    *(
        Patch(
            module=f"{package}.trainer.connectors.accelerator_connector",
            versions=("2.6.6", "2.6.6"),
            reason='Lightning takes accelerator="tpu" to mean torch_xla.',
            function="libraries.lightning:adapt",
            test="patches/test_libraries.py::test_lightning_trains_as_on_the_cpu",
            needs=("Accelerator", "MixedPrecision", "SingleDeviceStrategy", "XLAAccelerator"),
            calls={
                "_AcceleratorConnector._check_and_init_precision": 1,
                "_AcceleratorConnector._choose_auto_accelerator": 0,
                "_AcceleratorConnector._init_strategy": 1,
                "_AcceleratorConnector._set_parallel_devices_and_init_accelerator": 1,
            },
        )
        for package in ("lightning.pytorch", "pytorch_lightning")
    ),
    Patch(
        module="lm_eval.models.huggingface",
        versions=("0.4.13", "0.4.13"),
        reason="lm-eval takes a device that it does not list for the CPU.",
        function="libraries.lm_eval:adapt",
        test="serving/test_evaluation.py::test_lm_eval_runs_on_the_device",
        needs=("HFLM.__init__", "eval_logger"),
        calls={"HFLM._get_config": 2},
    ),
    Patch(
        module="safetensors",
        versions=("0.8.0", "0.8.0"),
        reason='safetensors refuses to load onto "tpu", which PEFT asks for by itself.',
        function="libraries.safetensors:adapt",
        test="patches/test_libraries.py::test_safetensors_loads_onto_the_device",
        needs=("safe_open",),
    ),
    Patch(
        module="torchao.quantization",
        versions=("0.18.0", "0.18.0"),
        reason="torchao converts whole weights before their product, and has no int4.",
        function="libraries.quantization:adapt_torchao",
        test="quantized/test_checkpoints.py::test_a_checkpoint_stays_packed_and_matches_its_weights",
        needs=("Int8Tensor", "Int4Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor"),
        calls={
            "quant_api._int4_weight_only_quantize_tensor": 2,
            "quant_api._float8_dynamic_activation_float8_weight_quantize_tensor": 2,
            "quant_api._check_hardware_support": 1,
        },
        is_new=True,
    ),
    Patch(
        module="transformers.quantizers.quantizer_finegrained_fp8",
        versions=_TRANSFORMERS,
        reason="An FP8 checkpoint is expanded to bfloat16 as it loads.",
        function="libraries.quantization:adapt_fp8_quantizer",
        test="quantized/test_checkpoints.py::test_a_checkpoint_stays_packed_and_matches_its_weights",
        calls={"FineGrainedFP8HfQuantizer.validate_environment": 1},
        is_new=True,
    ),
    Patch(
        module="transformers.integrations.finegrained_fp8",
        versions=_TRANSFORMERS,
        reason="FP8 layers call Triton kernels.",
        function="libraries.quantization:adapt_fp8_layers",
        test="quantized/test_checkpoints.py::test_a_checkpoint_stays_packed_and_matches_its_weights",
        calls={"load_finegrained_fp8_kernel": 0},
        is_new=True,
    ),
    Patch(
        module="transformers.quantizers.quantizer_mxfp4",
        versions=_TRANSFORMERS,
        reason="An MXFP4 checkpoint is expanded to bfloat16 as it loads.",
        function="libraries.quantization:adapt_mxfp4_quantizer",
        test="quantized/test_checkpoints.py::test_a_checkpoint_stays_packed_and_matches_its_weights",
        needs=("Mxfp4HfQuantizer.get_load_operations",),
        calls={"Mxfp4HfQuantizer.validate_environment": 1},
        is_new=True,
    ),
    Patch(
        module="transformers.generation.utils",
        versions=_TRANSFORMERS,
        reason="generate waits for each step before it records the next, on devices that it does "
        "not know.",
        function="libraries.transformers_generation:check_for_the_end_late",
        test="models/test_generate.py"
        "::test_checking_for_the_end_late_changes_nothing_that_a_caller_sees",
        needs=("DeferredStopCheck.is_supported", "GenerationMixin._sample"),
        calls={"DeferredStopCheck.finish": 1},
        is_new=True,
    ),
    Patch(
        module="transformers.generation.continuous_batching.continuous_api",
        versions=_TRANSFORMERS,
        reason="Continuous batching builds its masks on the device, and compiles at most steps.",
        function="libraries.transformers_batching:adapt",
        test="serving/test_batching.py::test_waves_of_requests_match_the_cpu_and_settle",
        needs=("PagedAttentionCache", "ContinuousBatchingIOs"),
        calls={
            "hook_cached_tensor_meta": 2,
            "ContinuousBatchingManager._run_probe_and_infer_num_sectors": 2,
            "ContinuousBatchingManager.switch_to_cb_friendly_attn": 3,
            "ContinuousBatchProcessor._generation_step": 2,
            "ContinuousBatchProcessor.warmup": 2,
        },
        is_new=True,
    ),
    Patch(
        module="transformers.masking_utils",
        versions=_TRANSFORMERS,
        reason="Each step of generate reads its mask back, so one with a mask cannot be replayed.",
        function="libraries.transformers:answer_for_known_masks",
        test="graphs/test_decoding.py::test_steps_are_replayed_and_give_the_same_tokens",
        calls={
            "_preprocess_mask_arguments": 6,
            "_ignore_causal_mask_sdpa": 6,
            "_ignore_bidirectional_mask_sdpa": 3,
        },
        is_new=True,
    ),
    Patch(
        module="transformers.masking_utils",
        versions=_TRANSFORMERS,
        reason="A padding-free batch gets a mask of all pairs of tokens.",
        function="libraries.transformers_attention:note_packed_masks",
        test="models/test_padding_free.py::test_memory_is_linear",
        calls={"create_causal_mask": 4, "create_sliding_window_causal_mask": 4},
    ),
    Patch(
        module="transformers.integrations.sdpa_attention",
        versions=_TRANSFORMERS,
        reason="A padding-free batch attends through a mask of all pairs of tokens.",
        function="libraries.transformers_attention:adapt_sdpa",
        test="models/test_padding_free.py::test_memory_is_linear",
        calls={"sdpa_attention_forward": 5},
    ),
    Patch(
        module="transformers.integrations.flash_attention",
        versions=_TRANSFORMERS,
        reason='"flash_attention_2" calls a package for CUDA.',
        function="libraries.transformers_attention:adapt_flash",
        test="models/test_padding_free.py::test_a_flat_batch_matches_its_sequences",
        needs=("_flash_attention_forward",),
    ),
    Patch(
        module="transformers.modeling_utils",
        versions=_TRANSFORMERS,
        reason='"flash_attention_2" is refused without a package for CUDA.',
        function="libraries.transformers_attention:allow_flash",
        test="models/test_padding_free.py::test_a_flat_batch_matches_its_sequences",
        calls={"PreTrainedModel._check_and_adjust_attn_implementation": 2},
    ),
    Patch(
        module="transformers.utils.import_utils",
        versions=_TRANSFORMERS,
        reason="Models read their masks back while a graph is being captured, on devices other "
        "than CUDA and XPU.",
        function="libraries.transformers:tell_of_graph_capture",
        test="graphs/test_graphs.py::test_a_training_step_of_a_language_model",
        calls={"is_cuda_stream_capturing": 0},
        is_new=True,
    ),
    Patch(
        module="transformers.integrations.moe",
        versions=_TRANSFORMERS,
        reason="Experts have no layer name, so the kernels library cannot replace them.",
        function="libraries.transformers:name_experts",
        test="patches/test_libraries.py::test_experts_are_offered_to_kernels_that_ask_for_them",
        calls={"use_experts_implementation": 1},
    ),
    Patch(
        module="transformers.distributed.expert_parallel",
        versions=_TRANSFORMERS,
        reason="In training, each layer of experts reads the counts of its tokens back.",
        function="libraries.transformers_experts:adapt",
        test="ranks/parallelism.py::fsdp_with_experts",
        calls={"AutoEP.__call__": 4},
        is_new=True,
    ),
    Patch(
        module="transformers.cache_utils",
        versions=_TRANSFORMERS,
        reason="A cache that offloads asks CUDA for the stream of any device.",
        function="libraries.transformers:give_caches_a_stream",
        test="patches/test_libraries.py::test_an_offloaded_cache_gives_the_same_tokens",
        calls={"Cache.prefetch": 2},
    ),
    Patch(
        module="transformers.trainer",
        versions=_TRANSFORMERS,
        reason="Trainer's checkpoints lack the device's random state, so a run does not resume "
        "exactly.",
        function="libraries.transformers_trainer:adapt",
        test="patches/test_libraries.py::test_trainer_resumes_exactly_with_dropout",
        calls={"Trainer._save_rng_state": 2, "Trainer._load_rng_state": 2},
    ),
    Patch(
        module="torchvision",
        versions=("0.29.2", "0.29.2"),
        reason="nms and roi_align have no kernels for the device, and would run on the host.",
        function="libraries.torchvision:add_kernels",
        test="clients/test_vision.py::test_a_detector_finds_the_same_boxes",
        needs=("ops.nms", "ops.roi_align"),
    ),
    Patch(
        module="helion",
        versions=("1.5.2", "1.5.2"),
        reason="Unless HELION_BACKEND says otherwise, a kernel is compiled to Triton.",
        function="libraries.helion:prefer_pallas",
        test="clients/test_helion.py::test_a_kernel_runs_with_default_settings",
        needs=("Settings.backend",),
    ),
)
