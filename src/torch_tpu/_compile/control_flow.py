"""The device's kernels for cond, while_loop, scan and map, in eager mode and in a capture alike.

Each records its bodies as a branch or a loop. Where it cannot, it leaves the op to PyTorch's own
kernel, which runs it from Python.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torch_tpu import _C
from torch_tpu._compile import recording_ops

# PyTorch's own kernel for associative_scan only calls other ops, to a logarithmic depth.
OPERATORS = ("cond", "while_loop", "scan", "map_impl", "associative_scan")
# What `torch.tensor(2.0)` is traced as. It is the same on every turn, so it may lie on the CPU.
_LITERALS = (torch.tensor, torch.ops.aten.lift_fresh_copy.default, torch.ops.aten.detach.default)


def _devices(values: Any) -> set[torch.device]:
    return {x.device for x in tree_leaves(values) if isinstance(x, torch.Tensor)}


def _only_records(node: Node) -> bool:
    """A body is called only once, so it must have no effect but to record ops."""
    target = node.target
    # Dynamo's graphs and AOTAutograd's differ in the name.
    devices = _devices(node.meta.get("val", node.meta.get("example_value")))
    is_constant = node.op == "get_attr" or target in _LITERALS
    if not is_constant and any(device.type != "tpu" for device in devices):
        return False
    if node.meta.get("unbacked_bindings"):
        return False
    # The stand-ins for a body's inputs do not lie where those do.
    if "as_strided" in str(target):
        return False
    if isinstance(target, HigherOrderOperator):
        return target.name() in (*OPERATORS, "flex_attention")
    if isinstance(target, OpOverload):
        if torch.Tag.data_dependent_output in target.tags:
            return False
        target = target.overloadpacket
    if isinstance(target, OpOverloadPacket):
        name = target._qualified_op_name
        return name.startswith(("aten::", "prims::")) or name in recording_ops
    return True


def can_record(bodies: Sequence[Any], operands: Any) -> bool:
    """What only shows while a body is recorded, such as a fallback, is found out then."""
    return (
        [device.type for device in _devices(operands)] == ["tpu"]
        and all(isinstance(body, GraphModule) for body in bodies)
        and all(
            _only_records(node)
            for body in bodies
            for module in body.modules()
            if isinstance(module, GraphModule)
            for node in module.graph.nodes
        )
    )


def _flat(body: Callable[..., Any]) -> Callable[[list[Any]], list[Any]]:
    return lambda inputs: tree_leaves(body(*inputs))


def _cond(predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    if not isinstance(predicate, torch.Tensor):
        return None
    if not can_record([if_true, if_false], [predicate, operands]):
        return None
    structures = []

    def first_side(inputs: list[Any]) -> list[Any]:
        results, structure = tree_flatten(if_true(*inputs))
        structures.append(structure)
        return results

    results = _C.record_branch(predicate, first_side, _flat(if_false), operands)
    return tree_unflatten(results, structures[0])


def _while_loop(
    condition: Any, body: Any, initial: Sequence[Any], others: Sequence[Any], **mutations: Any
) -> Any:
    if any(mutations.values()) or not can_record([condition, body], [initial, others]):
        return None
    if not all(isinstance(x, torch.Tensor) for x in initial):
        return None
    return tuple(_C.record_while_loop(_flat(condition), _flat(body), initial, others))


def _scan(
    body: Any, initial: Sequence[Any], rows: Sequence[Any], others: Sequence[Any], **mutations: Any
) -> Any:
    if any(mutations.values()) or not can_record([body], [initial, rows, others]):
        return None
    return tuple(_C.record_scan(_flat(body), initial, rows, others))


def _map(body: Any, rows: Sequence[Any], others: Sequence[Any]) -> Any:
    return _scan(body, (), rows, others)


def _register(op: HigherOrderOperator, record: Callable[..., Any]) -> None:
    """`record` gives None, or raises, for what it cannot record."""
    from_python = op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        # If the error is the user's, it is raised again below, unless that body never runs.
        with contextlib.suppress(Exception):
            if (results := record(*args, **kwargs)) is not None:
                return results
        return from_python(*args, **kwargs)

    op.py_impl(torch._C.DispatchKey.PrivateUse1)(kernel)


def register_kernels() -> None:
    ops = torch.ops.higher_order
    _register(ops.cond, _cond)
    _register(ops.while_loop, _while_loop)
    _register(ops.scan, _scan)
    _register(ops.map_impl, _map)
    # They let the autocasting of other devices through to their bodies, but have no rule for ours.
    autocast = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
    for name in (*OPERATORS, "while_loop_stack_output"):
        getattr(ops, name).fallthrough(autocast)
