"""From Dynamo's graph, through AOTAutograd and its cache, to schedules."""

import collections
import contextvars
import dataclasses
import functools
import importlib.metadata
import pathlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import SyntheticBaseAOTInput, ViewBaseAOTInput
from torch._functorch._aot_autograd.schemas import OutputType, SerializableAOTDispatchCompiler
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.output_code import OutputCode
from torch.utils.checkpoint import CheckpointPolicy

from torch_tpu._compile import segmenting
from torch_tpu._compile.schedule import Flags, Schedule

# Google's backend has these. Here the runtime chooses buckets, and compiles at the first call.
_IGNORED_OPTIONS = ("async_compile", "bucket_size", "num_dynamic_buckets")

# A schedule is cached without its flags, and AOTAutograd has no way to pass them on.
_flags: contextvars.ContextVar[Flags] = contextvars.ContextVar("flags")


@dataclasses.dataclass
class _CompiledSchedule(OutputCode):
    schedule: Schedule
    # A field, since AOTAutograd's wrappers copy only the attributes of the instance.
    _boxed_call: bool = True

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.schedule.run(inputs)  # type: ignore[arg-type]

    def post_compile(self, *_: Any, **__: Any) -> None:
        self.schedule.prepare(_flags.get())

    def prepare_for_serialization(self) -> None:
        pass

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


def _stop_replay_on_merged_inputs(graph: torch.fx.GraphModule, outputs: list[Any]) -> None:
    """AOTAutograd merges overlapping inputs into bases, which it passes first. It would then replay
    the view that an output took of such an input on the whole base."""
    merged = sum(
        isinstance(node.meta.get("desc"), (SyntheticBaseAOTInput, ViewBaseAOTInput))
        for node in graph.graph.find_nodes(op="placeholder")
    )
    for i, output in enumerate(outputs):
        if output.output_type is OutputType.alias_of_input and output.base_idx < merged:
            outputs[i] = dataclasses.replace(output, view_meta_sequence=None)


def _compile(graph: torch.fx.GraphModule, _: Any, *, is_backward: bool) -> _CompiledSchedule:
    # AOTAutograd refuses `retain_graph` once it has offered saved tensors for reuse. The runtime
    # needs no such offer, since it sees for itself what is no longer referred to.
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    if metadata and metadata.bw_donated_idxs:
        metadata.bw_donated_idxs.clear()
    if metadata and not is_backward:
        _stop_replay_on_merged_inputs(graph, metadata.output_info)
    compiled = _CompiledSchedule(segmenting.to_schedule(graph, is_backward))
    compiled.post_compile()
    return compiled


def _compiler(is_backward: bool) -> SerializableAOTDispatchCompiler:
    return SerializableAOTDispatchCompiler(
        _CompiledSchedule, functools.partial(_compile, is_backward=is_backward)
    )


def _partition(joint: torch.fx.GraphModule, inputs: Any, **keywords: Any) -> Any:
    # PyTorch can replay random numbers for its own devices only, so checkpointing keeps ours.
    for node in joint.graph.nodes:
        if "recompute" in node.meta and segmenting.is_random(node):
            for kept in (node, *segmenting.items_of(node)):
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, inputs, **keywords)


def _flags_of(options: Mapping[str, Any]) -> Flags:
    for name, value in options.items():
        if not name.startswith("xla_") and name not in ("serializable", *_IGNORED_OPTIONS):
            raise ValueError(
                f'the backend "tpu" has no option "{name}". It takes "serializable", and flags of '
                'the compiler, whose names begin with "xla_"'
            )
        if not isinstance(value, (bool, int, str)):
            raise TypeError(
                f'the option "{name}" must be a bool, an int or a str, but got {value!r}'
            )
    return sorted((name, value) for name, value in options.items() if name.startswith("xla_"))


@functools.cache
def _version() -> str:
    """Tells our entries in PyTorch's cache from Inductor's, and from those of other releases."""
    source = b"".join(
        file.read_bytes() for file in sorted(pathlib.Path(__file__).parent.glob("*.py"))
    )
    return f"tpu-{importlib.metadata.version('open-torch-tpu')}-{zlib.crc32(source)}"


def _overlaps(inputs: Sequence[Any]) -> str:
    """Which inputs share a storage, and where in it. The key of PyTorch's cache leaves that out."""
    places = collections.defaultdict(list)
    for i, x in enumerate(inputs):
        if isinstance(x, torch.Tensor) and torch._C._has_storage(x):
            places[x.untyped_storage()._cdata].append((i, x.storage_offset()))
    return str([each for each in places.values() if len(each) > 1])


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any]
) -> Callable[..., Any]:
    compile_both = aot_autograd(
        fw_compiler=_compiler(is_backward=False),
        bw_compiler=_compiler(is_backward=True),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    settings = {
        "bundled_autograd_cache": True,
        "force_non_lazy_backward_lowering": True,
        # The strides that would stand in for a replay can be wrong after an `out=`.
        "view_replay_for_aliased_outputs": True,
    }
    if not options.get("serializable", True):
        settings["enable_autograd_cache"] = False
    token = _flags.set(_flags_of(options))
    try:
        config: Any = torch.compiler.config
        tag = config.cache_key_tag + _version() + _overlaps(example_inputs)
        with torch._functorch.config.patch(settings), config.patch(cache_key_tag=tag):
            return compile_both(graph, example_inputs)
    finally:
        _flags.reset(token)
