"""Changes a syntax tree so that it uses our device. Every line keeps its number."""

import ast
from collections.abc import Iterable
from typing import Any

from torch_tpu._api import device as tpu
from torch_tpu._cli.run import cuda, names

_HELPERS = "__tpu__"
# Functions and methods whose positional arguments may name a device or a backend.
_TAKE_DEVICES = frozenset(
    ["DeviceMesh", "Event", "Generator", "GradScaler", "Stream", "autocast", "device",
     "get_autocast_dtype", "get_device_module", "init_device_mesh", "init_process_group",
     "is_autocast_available", "is_autocast_enabled", "load", "load_file", "new_group", "pin_memory",
     "set_autocast_dtype", "set_autocast_enabled", "set_default_device", "to", "to_empty"]
).union(tpu.__all__)  # fmt: skip


def _helper(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(_HELPERS, ast.Load()), name, ast.Load())


def _through(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(_helper(name), list(arguments), []), arguments[-1])


def _names_cuda(node: ast.expr) -> bool:
    if isinstance(node, (ast.Tuple, ast.List, ast.Set)):
        return any(map(_names_cuda, node.elts))
    if isinstance(node, ast.JoinedStr):
        return any(map(_names_cuda, node.values[:1]))
    return isinstance(node, ast.Constant) and names.device(node.value) is not node.value


def _is_type(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "type"


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _redirected(module: str | None) -> str | None:
    is_cuda = module is not None and f"{module}.".startswith("torch.cuda.")
    return cuda.__name__ + module.removeprefix("torch.cuda") if module and is_cuda else None


class _Rewriter(ast.NodeTransformer):
    def __init__(self, aliases: Iterable[ast.alias]) -> None:
        aliases = list(aliases)
        self._torch = {"torch", *(each.asname for each in aliases if each.name == "torch")}
        self._takers = _TAKE_DEVICES | {x.asname for x in aliases if x.name in _TAKE_DEVICES}

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            return node
        if node.attr == "cuda" and getattr(node.value, "id", "") in self._torch:
            return ast.copy_location(_helper("cuda"), node)
        if node.attr == "is_cuda":
            return ast.copy_location(_through("is_cuda", node.value), node)
        if node.attr == "is_nccl_available":
            return ast.copy_location(
                ast.Attribute(_helper("cuda"), "is_available", ast.Load()), node
            )
        if node.attr == "CUDA" and _last_name(node.value) == "ProfilerActivity":
            node.attr = "PrivateUse1"
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        name = _last_name(node.func)
        if name in self._takers:
            node.args = [
                x if isinstance(x, ast.Starred) else _through("device", x) for x in node.args
            ]
        elif (
            name == "startswith"
            and isinstance(node.func, ast.Attribute)
            and any(map(_names_cuda, node.args))
        ):
            node.func.value = _through("device", node.func.value)
            node.args[0] = _through("comparable", node.args[0])
        for keyword in node.keywords:
            if keyword.arg is None:
                keyword.value = _through("keywords", keyword.value)
            elif keyword.arg in names.KEYWORDS:
                keyword.value = _through("argument", ast.Constant(keyword.arg), keyword.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        """Both sides are translated, so "cuda" equals itself and also our device's name."""
        operands = [node.left, *node.comparators]
        is_equality = all(isinstance(x, (ast.Eq, ast.NotEq, ast.In, ast.NotIn)) for x in node.ops)
        translates = is_equality and any(_names_cuda(x) or _is_type(x) for x in operands)
        self.generic_visit(node)
        if translates:
            node.left = _through("comparable", node.left)
            node.comparators = [_through("comparable", x) for x in node.comparators]
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and _is_type(node.slice):
            return ast.copy_location(_through("lookup", node.value, node.slice), node)
        return node

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.pattern:
        if not isinstance(node.value, ast.Constant) or not _names_cuda(node.value):
            return node
        ours = ast.MatchValue(ast.Constant(names.device(node.value.value)))
        return ast.copy_location(ast.MatchOr([node, ours]), node)

    def visit_MatchClass(self, node: ast.MatchClass) -> ast.pattern:
        return node

    def visit_Import(self, node: ast.Import) -> ast.stmt:
        for alias in node.names:
            if alias.asname:
                alias.name = _redirected(alias.name) or alias.name
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        if node.level > 0:
            return [node]
        node.module = _redirected(node.module) or node.module
        ours = [each for each in node.names if (node.module, each.name) == ("torch", "cuda")]
        if not ours:
            return [node]
        return [node, ast.copy_location(ast.ImportFrom(names.__name__, ours, 0), node)]


def rewrite(tree: ast.Module) -> ast.Module:
    aliases = (node for node in ast.walk(tree) if isinstance(node, ast.alias))
    rewritten: Any = _Rewriter(aliases).visit(tree)
    # Nothing may come before a docstring, or an import from the future.
    first = 0 if ast.get_docstring(tree) is None else 1
    while first < len(tree.body) and getattr(tree.body[first], "module", "") == "__future__":
        first += 1
    rewritten.body.insert(first, ast.Import([ast.alias(names.__name__, _HELPERS)]))
    return ast.fix_missing_locations(tree)
