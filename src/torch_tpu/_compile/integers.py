"""Turns the integers of loops and branches into tensors, so that they can stay on the device.

These are the integers that a while_loop carries, those that a body takes from `item()`, and what
is computed from them. A body that uses one in another way, as a size for instance, is left alone.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

aten = torch.ops.aten
# They mean the same for tensors. So do the divisions, if they cannot be by zero.
_ARITHMETIC = {
    getattr(operator, name)
    for name in ["add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"]
}
_DIVISIONS = (operator.floordiv, operator.mod)
# They take a tensor as their second operand, in place of a number.
_BINARY = {
    getattr(getattr(aten, name), overload): getattr(aten, name).Tensor
    for name in ["add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"]
    for overload in ("Scalar", "Tensor")
}
_HINTS = (aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)


def select(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    return x.movedim(dim, 0)[index.reshape(1)].squeeze(0)


def _is_integer(x: Any) -> bool:
    return isinstance(x.meta.get("val") if isinstance(x, Node) else x, (int, torch.SymInt))


def _example(device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device=device)


def _as_tensor(user: Node, number: Any, device: torch.device) -> Node:
    with user.graph.inserting_before(user):
        tensor = user.graph.call_function(
            aten.full.default, ([], number), {"dtype": torch.int64, "device": device}
        )
    tensor.meta["val"] = _example(device)
    return tensor


def _adapt(node: Node, numbers: set[Node]) -> bool:
    """Makes `node` take tensors for `numbers`, if it can. Adds it to those if it is one."""
    args: Any = node.args
    target = node.target
    places = [i for i, x in enumerate(args) if isinstance(x, Node) and x in numbers]
    if len(numbers.intersection(node.all_input_nodes)) != len({args[i] for i in places}):
        return False
    divides = target in _DIVISIONS and isinstance(args[1], int) and args[1] != 0
    if target in _ARITHMETIC or divides:
        numbers.add(node)
        kinds = [x.meta.get("val") if isinstance(x, Node) else x for x in args]
        return not any(isinstance(x, (float, torch.SymFloat)) for x in kinds)
    if target in _HINTS:
        node.graph.erase_node(node)
    elif target is torch.ops.higher_order.cond:
        return places == [0] and args[0] not in args[3]
    elif target is aten._assert_scalar.default:
        node.target = aten._assert_async.msg
    elif target is aten.select.int and places == [2]:
        node.target = select
        # It was for the offset of a view, and this is a copy.
        node.meta.pop("unbacked_bindings", None)
    elif target is aten.scalar_tensor.default:
        node.target, node.kwargs = aten._to_copy.default, {"dtype": node.meta["val"].dtype}
    elif target in _BINARY and places == [1]:
        node.target = _BINARY[target]
        # Unlike a number, a tensor would widen a narrower integer that has no dimensions either.
        x = args[0].meta["val"]
        return bool(x.dim() > 0 or x.is_floating_point() or x.dtype is torch.int64)
    else:
        return False
    return True


def without_integers(
    body: GraphModule, carried: Collection[int], device: torch.device, is_condition: bool = False
) -> GraphModule | None:
    """A copy that takes and gives tensors at the `carried` places, or None if there can be none."""
    graph = Graph()
    graph.output(graph.graph_copy(body.graph, {}))
    inputs = graph.find_nodes(op="placeholder", sort=False)
    numbers = {inputs[i] for i in carried}
    output = graph.output_node()
    for node in list(graph.nodes)[:-1]:
        if node.target is aten._local_scalar_dense.default and _is_integer(node):
            node.target, node.kwargs = aten._to_copy.default, {"dtype": torch.int64}
            node.args = (_scalar(node),)
            node.meta.pop("unbacked_bindings", None)
            numbers.add(node)
        elif not numbers.isdisjoint(node.all_input_nodes) and not _adapt(node, numbers):
            return None
    if not is_condition:
        results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        for i, x in enumerate(results):
            is_number = isinstance(x, Node) and x in numbers
            if is_number and i not in carried:
                return None
            if i in carried and not is_number:
                results[i] = _as_tensor(output, x, device)
        output.args = (tuple(results),)
    return GraphModule(body, graph)


def _scalar(item: Node) -> Node:
    with item.graph.inserting_before(item):
        return item.graph.call_function(aten.reshape.default, (item.args[0], []))


def carried_by(loop: Node) -> list[int]:
    initial: Any = loop.args[2]
    return [i for i, x in enumerate(initial) if _is_integer(x)]


def carry_as_tensors(loop: Node, device: torch.device) -> None:
    """An integer is read back after the loop only if something uses it."""
    carried = carried_by(loop)
    initial: Any = loop.args[2]
    loop.update_arg(
        2, tuple(_as_tensor(loop, x, device) if i in carried else x for i, x in enumerate(initial))
    )
    loop.meta.pop("unbacked_bindings", None)
    for item in list(loop.users):
        if item.args[1] not in carried:
            continue
        item.meta.pop("unbacked_bindings", None)
        if users := list(item.users):
            with loop.graph.inserting_after(item):
                number = loop.graph.call_function(aten._local_scalar_dense.default, (item,))
            number.meta["val"] = item.meta["val"]
            for user in users:
                user.replace_input_with(item, number)
        item.meta["val"] = _example(device)
