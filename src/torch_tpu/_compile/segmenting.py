"""Splits a graph of ATen ops into what one program can do and what Python must.

Python runs the ops on CPU tensors, those whose sizes depend on data, some collectives, custom ops,
which may do anything, and control flow around any of these. Most graphs have none, and become a
single segment.
"""

import collections
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from torch_tpu import _C
from torch_tpu._compile import control_flow, integers, recording_ops
from torch_tpu._compile.schedule import DeviceSegment, Register, Schedule, Segment, Step

aten = torch.ops.aten
_PURE_OPERATORS = ("flex_attention", "flex_attention_backward")
_COLLECTIVES = (
    "_c10d_functional",
    "_c10d_functional_autograd",
    "c10d_functional",
    "c10d",
    "_dtensor",
)
# The others involve the hosts, or only some of the ranks.
_FUSABLE = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")


def _tensors(nodes: Iterable[Node]) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("val") for node in nodes])
    return [value for value in values if isinstance(value, torch.Tensor)]


def _storages(nodes: Iterable[Node]) -> set[StorageWeakRef]:
    return {
        StorageWeakRef(x.untyped_storage()) for x in _tensors(nodes) if x.layout == torch.strided
    }


def _device_of(nodes: Iterable[Node]) -> torch.device | None:
    return next((x.device for x in _tensors(nodes) if x.device.type == "tpu"), None)


def is_random(node: Node) -> bool:
    return (
        isinstance(node.target, OpOverload)
        and torch.Tag.nondeterministic_seeded in node.target.tags
    )


def items_of(node: Node) -> list[Node]:
    return [user for user in node.users if user.target is operator.getitem]


def _writes(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _is_collective(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace in _COLLECTIVES


def _is_fusable(node: Node) -> bool:
    # A wait goes with its collective, since only that one's own tensor leads to its work.
    while node.target is operator.getitem or "wait_tensor" in str(node.target):
        node = node.all_input_nodes[0]
    if not _is_collective(node):
        return False
    name: str = node.target._opname  # type: ignore[union-attr]
    if name == "all_to_all_single":
        return len(set(tree_leaves(node.args[1:3]))) == 1
    return name.startswith(_FUSABLE)


def _may_draw(node: Node) -> bool:
    """Nothing tells what a custom op or the body of a loop does."""
    target = node.target
    if isinstance(target, HigherOrderOperator):
        return target.name() not in _PURE_OPERATORS
    if not isinstance(target, OpOverload) or _is_collective(node):
        return False
    return is_random(node) or not _records(target)


def _records(target: OpOverload) -> bool:
    return target.namespace in ("aten", "prims") or target._schema.name in recording_ops


def _takes_strides(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and "as_strided" in node.target.name()


# These two are steps of schedules.


def with_strides(x: torch.Tensor, strides: list[int]) -> torch.Tensor:
    return (
        x if list(x.stride()) == list(strides) else x.new_empty_strided(x.shape, strides).copy_(x)
    )


def after(x: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
    return _C.after(x, anchor)


def _insert_before(user: Node, function: Any, x: Node, *others: Any) -> Node:
    with user.graph.inserting_before(user):
        inserted = user.graph.call_function(function, (x, *others))
    inserted.meta["val"] = x.meta["val"]
    return inserted


def _allow_other_strides(graph: torch.fx.Graph) -> None:
    """The strides of our outputs are not always those that tracing predicted."""
    for node in list(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif _takes_strides(node) and (source := node.all_input_nodes[0]).op != "placeholder":
            value = source.meta["val"]
            if all(isinstance(stride, int) for stride in value.stride()) and not value._is_view():
                node.replace_input_with(
                    source, _insert_before(node, with_strides, source, value.stride())
                )


def _is_control_flow(node: Node) -> bool:
    target = node.target
    return isinstance(target, HigherOrderOperator) and target.name() in control_flow.OPERATORS


def _bodies(node: Node) -> list[Node]:
    return [x for x in node.args if isinstance(x, Node) and _is_subgraph(x)]


def _copy_graph(module: GraphModule) -> torch.fx.Graph:
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {})).meta = module.graph.output_node().meta
    for node in graph.find_nodes(op="get_attr"):
        node.meta["constant"] = operator.attrgetter(node.target)(module)
    return graph


def _as_module(graph: torch.fx.Graph) -> GraphModule:
    constants = {node.target: node.meta["constant"] for node in graph.find_nodes(op="get_attr")}
    return GraphModule(constants, graph)


def _adapt_bodies(graph: torch.fx.Graph) -> None:
    """Replaces the bodies of loops and branches by ones that can be recorded, where it can."""
    for node in list(filter(_is_control_flow, graph.nodes)):
        modules = []
        for place, body in enumerate(node.args):
            if body in _bodies(node):
                inner = _copy_graph(body.meta["constant"])
                _allow_other_strides(inner)
                _adapt_bodies(inner)
                modules.append(_as_module(inner))
                # Another op may share the body, and need it in another form.
                with graph.inserting_before(node):
                    own = graph.create_node("get_attr", f"{node.name}_body_{place}")
                own.meta["constant"] = modules[-1]
                node.update_arg(place, own)
                if not body.users:
                    graph.erase_node(body)
        device = _device_of([node, *node.all_input_nodes])
        if device is None:
            continue
        is_loop = node.target is torch.ops.higher_order.while_loop
        carried = integers.carried_by(node) if is_loop else []
        adapted = [
            integers.without_integers(module, carried, device, is_condition=is_loop and i == 0)
            for i, module in enumerate(modules)
        ]
        if control_flow.can_record(adapted, _tensors([node])):
            for body, module in zip(_bodies(node), adapted, strict=True):
                body.meta["constant"] = module
            if carried:
                integers.carry_as_tensors(node, device)


def _hold_back_recomputation(graph: torch.fx.Graph) -> None:
    """XLA would otherwise be free to recompute all the checkpointed regions first."""
    gradients: set[Node] = set()
    latest = None
    held: dict[tuple[Node, Node], Node] = {}
    for node in list(graph.nodes):
        if node.name.startswith("tangents") or not gradients.isdisjoint(node.all_input_nodes):
            gradients.add(node)
            if isinstance(node.meta.get("val"), torch.Tensor) and _device_of([node]):
                latest = node
        elif latest and node.op == "call_function" and "recompute" in node.meta:
            for saved in node.all_input_nodes:
                if saved.op == "placeholder" and _device_of([saved]) == _device_of([latest]):
                    if (saved, latest) not in held:
                        held[saved, latest] = _insert_before(node, after, saved, latest)
                    node.replace_input_with(saved, held[saved, latest])


def _belongs_on_device(node: Node, fuse: bool) -> bool | None:
    """None for arithmetic on sizes and for unpacking, which can go anywhere."""
    target = node.target
    if target in (with_strides, after):
        return _device_of([node]) is not None
    if _is_control_flow(node):
        # A predicate on the CPU is uploaded, like any other input of a program.
        is_cond = target is torch.ops.higher_order.cond
        operands: list[Node] = [node]
        map_arg(node.args[1:] if is_cond else node.args, operands.append)
        bodies = [body.meta["constant"] for body in _bodies(node)]
        sizes_are_known = not node.meta.get("unbacked_bindings")
        return sizes_are_known and control_flow.can_record(bodies, _tensors(operands))
    if isinstance(target, HigherOrderOperator):
        return target.name() in _PURE_OPERATORS and _device_of([node]) is not None
    if not isinstance(target, OpOverload):
        return None
    if _is_collective(node):
        return fuse and _is_fusable(node) and _device_of([node]) is not None
    changes_layout = torch.Tag.inplace_view in target.tags
    reads_data = (
        node.meta.get("unbacked_bindings") or torch.Tag.data_dependent_output in target.tags
    )
    if not _records(target) or changes_layout or reads_data:
        return False
    if _tensors([node]):
        return _device_of([node]) is not None and all(
            x.layout == torch.strided for x in _tensors([node, *node.all_input_nodes])
        )
    return (
        True
        if _device_of(node.all_input_nodes)
        and (_writes(node) or target.overloadpacket is aten._assert_async)
        else None
    )


def _stages(nodes: Iterable[Node], fuse: bool) -> dict[int, list[Node]]:
    """Python runs the even ones, and the device the odd ones. Each node goes as early as it can."""
    stage_of: dict[Node, int] = {}
    # The last stages that used each storage, and that wrote to it.
    used: dict[StorageWeakRef, int] = {}
    written: dict[StorageWeakRef, int] = {}
    # Collectives keep their order, since other ranks may have other graphs.
    latest_collective = 0
    # So do random draws, since each takes the generator's next key.
    latest_draw = 0
    stages = collections.defaultdict(list)
    for node in nodes:
        stage = max((stage_of.get(source, 0) for source in node.all_input_nodes), default=0)
        if node.op == "call_function":
            storages = _storages(node.all_input_nodes)
            earlier = used if _writes(node) else written
            stage = max([stage, *(earlier.get(storage, 0) for storage in storages)])
            if _is_collective(node):
                stage = max(stage, latest_collective)
            if _may_draw(node):
                stage = max(stage, latest_draw)
            on_device = _belongs_on_device(node, fuse)
            if on_device is not None and on_device != (stage % 2 == 1):
                stage += 1
            stages[stage].append(node)
            if _is_collective(node):
                latest_collective = stage
            if _may_draw(node):
                latest_draw = stage
            used.update({storage: max(stage, used.get(storage, 0)) for storage in storages})
            if _writes(node):
                written.update(dict.fromkeys(storages, stage))
        stage_of[node] = stage
    return dict(sorted(stages.items()))


def _pinned_storages(graph: torch.fx.Graph, is_backward: bool) -> set[StorageWeakRef]:
    """Those that must be used where they lie, since a copy of a part would not do."""
    output = graph.output_node()
    roles = output.meta.get("desc") or [None] * len(output.args[0])  # type: ignore[arg-type]
    pinned = [
        node
        for node, role in zip(output.args[0], roles, strict=True)  # type: ignore[arg-type]
        if isinstance(node, Node) and not type(role).__name__.startswith("SavedForBackwards")
    ]
    for node in graph.nodes:
        # Saved activations lie where the forward graph put them, which is always the same place.
        saved = (
            is_backward
            and node.op == "placeholder"
            and not node.name.startswith(("primals", "tangents"))
        )
        if saved:
            pinned.append(node)
        elif _takes_strides(node) or (_writes(node) and isinstance(node.args[0], Node)):
            pinned.append(node.all_input_nodes[0])
        elif _writes(node):
            pinned += node.all_input_nodes
    return _storages(pinned)


def _is_subgraph(node: Node) -> bool:
    return isinstance(node.meta.get("constant"), torch.nn.Module)


def _reference(node: Node, number: dict[Node, int]) -> Any:
    return node.meta["constant"] if _is_subgraph(node) else Register(number[node])


def _sources(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if not _is_subgraph(source)]


def _step(node: Node, number: dict[Node, int]) -> Step:
    target: Any = node.target
    if isinstance(target, OpOverload):
        target = str(target)
    elif isinstance(target, HigherOrderOperator):
        target = f"higher_order.{target.name()}"
    arguments: Any = map_arg((node.args, node.kwargs), lambda source: _reference(source, number))
    frames = (node.meta.get("stack_trace") or "  an unknown line").strip("\n")
    return Step(target, arguments, number[node], frames)


def _segments(
    all_nodes: Iterable[Node],
    wanted: Iterable[Node],
    number: dict[Node, int],
    pinned: set[StorageWeakRef],
    fuse: bool,
) -> list[Segment]:
    needed = set(wanted)
    segments: list[Segment] = []
    for stage, nodes in reversed(_stages(all_nodes, fuse).items()):
        members = set(nodes)
        inputs = list(
            dict.fromkeys(
                source for node in nodes for source in _sources(node) if source not in members
            )
        )
        results = [node for node in nodes if node in needed]
        outputs = [number[node] for node in results]
        last_uses = [number[node] for node in inputs if node not in needed]
        needed.update(inputs)

        steps = [_step(node, number) for node in nodes]
        kept = set(outputs)
        for node, step in zip(reversed(nodes), reversed(steps), strict=True):
            step.last_uses = [number[x] for x in (node, *_sources(node)) if number[x] not in kept]
            kept.update(step.last_uses)

        parts = (steps, [number[node] for node in inputs], outputs, last_uses)
        if stage % 2 == 0:
            segments.insert(0, Segment(*parts))
            continue
        movable = [pinned.isdisjoint(_storages([node])) for node in inputs]
        on_host = [
            place
            for place, node in enumerate(inputs)
            if _tensors([node]) and not _device_of([node])
        ]
        device = _device_of([*nodes, *inputs]) or torch.device("tpu")
        is_fused = any(map(_is_collective, nodes))
        apart = _segments(nodes, results, number, pinned, fuse=False) if is_fused else []
        segments.insert(0, DeviceSegment(*parts, device, movable, on_host, apart))
    return segments


def to_schedule(module: GraphModule, is_backward: bool) -> Schedule:
    graph = _copy_graph(module)
    pinned = _pinned_storages(graph, is_backward)
    _allow_other_strides(graph)
    _adapt_bodies(graph)
    constants = [node for node in graph.nodes if node.op == "get_attr"]
    if is_backward:
        _hold_back_recomputation(graph)

    order = {"placeholder": 0, "get_attr": 1}
    number = {
        node: i
        for i, node in enumerate(sorted(graph.nodes, key=lambda node: order.get(node.op, 2)))
    }
    output = graph.output_node()
    segments = _segments(graph.nodes, output.all_input_nodes, number, pinned, fuse=True)
    results: Any = map_arg(output.args[0], lambda node: _reference(node, number))
    computed = sum(node.op == "call_function" for node in graph.nodes)
    return Schedule(
        [node.meta["constant"] for node in constants], computed, segments, list(results)
    )
