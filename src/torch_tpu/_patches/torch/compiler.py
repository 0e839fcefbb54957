"""Lets torch.compile trace and compile for the device."""

import functools
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_tpu import _C
from torch_tpu._compile import backend, control_flow


def _is_on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "tpu"


def take_over_from_inductor(module: Any) -> None:
    inductor = module._TorchCompileInductorWrapper
    compile_with_inductor = inductor.__call__

    @functools.wraps(compile_with_inductor)
    def choose(self: Any, graph: Any, inputs: Any, **keywords: Any) -> Any:
        nodes = graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ()
        values = tree_leaves([inputs, [node.meta.get("example_value") for node in nodes]])
        if any(map(_is_on_device, values)):
            return backend(graph, inputs)
        return compile_with_inductor(self, graph, inputs, **keywords)

    inductor.__call__ = choose


def trace_whole_steps(module: Any) -> None:
    """Only where Dynamo would otherwise raise, and only in a program that uses the device."""
    run = module.InstructionTranslator.run

    @functools.wraps(run)
    def run_with_more(self: Any) -> Any:
        if not (self.one_graph and _C.started()):
            return run(self)
        from torch_tpu._compile import recurrent

        recurrent.register_kernels()
        with module.config.patch(allow_rnn=True, trace_autograd_ops=True):
            return run(self)

    module.InstructionTranslator.run = run_with_more


def trace_grouped_mm_in_any_dtype(module: Any) -> None:
    strict = module._meta_grouped_mm_common

    @functools.wraps(strict)
    def sizes(a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(a, "fake_device", a.device).type != "tpu" or kwargs.get("scale_a") is not None:
            return strict(a, b, *args, **kwargs)
        return module._create_grouped_mm_output_tensor(a, b, kwargs["offs"], kwargs["out_dtype"])

    module._meta_grouped_mm_common = sizes


def allow_flex_attention(module: Any) -> None:
    validate = module._validate_device

    def validate_others(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "tpu":
            validate(query, key, value)

    module._validate_device = validate_others
    keys: Any = torch._C.DispatchKey
    ops: Any = torch.ops.higher_order

    def kernel(name: str, *arguments: Any, **named: Any) -> Any:
        from torch_tpu._compile import flex

        with torch.no_grad(), torch._C._DisableAutocast():
            return getattr(flex, name)(*arguments, **named)

    def autocast(query: Any, key: Any, value: Any, *rest: Any, **named: Any) -> Any:
        dtype = torch.get_autocast_dtype("tpu")
        inputs = (x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value))
        with torch.autocast("tpu", enabled=False):
            return ops.flex_attention(*inputs, *rest, **named)

    ops.flex_attention.py_impl(keys.PrivateUse1)(functools.partial(kernel, "forward"))
    if keys.AutocastPrivateUse1 not in ops.flex_attention.py_kernels:  # Newer torch has its own.
        ops.flex_attention.py_impl(keys.AutocastPrivateUse1)(autocast)
    ops.flex_attention_backward.py_impl(keys.PrivateUse1)(functools.partial(kernel, "backward"))
    ops.flex_attention_backward.fallthrough(keys.AutocastPrivateUse1)


def record_control_flow(_: Any) -> None:
    control_flow.register_kernels()


def allow_pointwise_scans(module: Any) -> None:
    """The generic mode gives the same results. Unlike the pointwise one, its gradients take linear
    memory and may reach closures."""
    scan = module.associative_scan

    @functools.wraps(scan)
    def associative_scan(
        combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
    ) -> Any:
        if combine_mode == "pointwise" and all(_is_on_device(x) for x in tree_leaves(xs)):
            combine_mode = "generic"
        return scan(combine_fn, xs, dim, reverse, combine_mode)

    module.associative_scan = associative_scan
    # The function hides the module that defines it, from which it is imported as well.
    vars(sys.modules[scan.__module__])["associative_scan"] = associative_scan
