"""A whole training step, traced once and launched as one program."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torch_tpu import _C, _compile
from torch_tpu._api.optimizers import Optimizer

_Compiler = Callable[..., Callable[..., Any]]


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)), {}


def _usual_loss(output: Any, targets: Tensor | None) -> Tensor:
    first = next((x for x in tree_leaves(output) if isinstance(x, Tensor)), None)
    if first is None:
        raise TypeError(f"expected the model to give a tensor, but got {type(output).__name__}")
    if targets is not None:
        return torch.nn.functional.mse_loss(first, targets)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return first.mean() if loss is None else loss


def _call_compiler(compiler: _Compiler, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
    try:
        inspect.signature(compiler).bind(graph, inputs)
    except TypeError:
        return compiler(graph)
    return compiler(graph, inputs)


class SingleTraceTrainer:
    """Updates the model's own parameters and buffers. With no optimiser, it fills their `.grad`.

    `compile_fn(graph, inputs)` or `compile_fn(graph)` compiles the traced step, and is by default
    the backend of torch.compile. `compute_loss_fn(model, args, kwargs)` gives the loss. Without
    it, that is the mean squared error against the targets, or the output's `loss`, or the mean of
    its first tensor.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | None = None,
        compile_fn: _Compiler | None = None,
        compute_loss_fn: Callable[..., Tensor] | None = None,
    ) -> None:
        if isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                "SingleTraceTrainer expected an optimiser of torch.tpu.optimizers, but got "
                f"torch.optim's {type(optimizer).__name__}. Capture its step with torch.tpu.graph"
            )
        self.model, self.optimizer = model, optimizer
        self._compile_fn, self._compute_loss_fn = compile_fn, compute_loss_fn
        trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self._trained = list(trained)
        self._group = optimizer.init_param_group(trained) if optimizer else trained

    @property
    def params(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters())

    @property
    def param_group(self) -> Any:
        """The optimiser's state with the parameters, or without an optimiser those alone."""
        return self._group

    def _run(self, group: Any, fixed: dict[str, Tensor], inputs: Any, targets: Any) -> list[Any]:
        params = group.params if self.optimizer else group
        leaves = {name: x.detach().requires_grad_() for name, x in params.items()}
        args, kwargs = _arguments(inputs)
        # The backward pass is inside too, since checkpointing runs the modules again.
        with torch.enable_grad(), _reparametrize_module(self.model, fixed | leaves, True):
            if self._compute_loss_fn:
                loss = self._compute_loss_fn(self.model, args, kwargs)
            else:
                loss = _usual_loss(self.model(*args, **kwargs), targets)
            grads = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        if self.optimizer is None:
            return [loss.detach(), *grads]
        updated = self.optimizer.step(group, dict(zip(leaves, grads, strict=True)))
        for old, new in zip(tree_leaves(group), tree_leaves(updated), strict=True):
            if isinstance(old, Tensor) and new is not old:
                old.copy_(new)
        return [loss.detach()]

    def _compile(self, leaves: list[Any], structure: Any, compiler: _Compiler) -> Any:
        def run(*tensors: Tensor) -> list[Any]:
            unused = iter(tensors)
            given = [next(unused) if isinstance(x, Tensor) else x for x in leaves]
            return self._run(*tree_unflatten(given, structure))

        # Each gets an object of its own, or a tensor that is given twice would be traced as one.
        tensors = [x.detach() for x in leaves if isinstance(x, Tensor)]
        if any(map(is_traceable_wrapper_subclass, tensors)):
            return run  # A DTensor's ops are recorded as they run, and fuse as eager ops do.
        graph = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)
        return _call_compiler(compiler, graph, tensors)

    def make_compiled_train_step(
        self, example_inputs: Any, example_targets: Any = None, compile_fn: _Compiler | None = None
    ) -> Callable[..., Tensor]:
        """Gives `step(inputs, targets=None)`, which gives the loss.

        A dictionary of inputs is keywords, and a sequence is positional. Other sizes than the
        examples' are traced when they come.
        """
        compiler = compile_fn or self._compile_fn or _compile.backend
        programs: dict[Any, Any] = {}

        def prepare(inputs: Any, targets: Any) -> tuple[Any, list[Tensor]]:
            fixed = dict([*self.model.named_parameters(), *self.model.named_buffers()])
            for name in self._trained:
                del fixed[name]
            inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
            leaves, structure = tree_flatten((self._group, fixed, inputs, targets))
            kinds = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
            key = kinds, structure, self.model.training
            if key not in programs:
                programs[key] = self._compile(leaves, structure, compiler)
            return programs[key], [x.detach() for x in leaves if isinstance(x, Tensor)]

        @torch.no_grad()
        def step(inputs: Any, targets: Any = None) -> Tensor:
            program, tensors = prepare(inputs, targets)
            results: list[Tensor] = program(*tensors)
            loss, *grads = results
            del tensors
            for name, grad in zip(self._trained, grads, strict=False):
                self._group[name].grad = grad
            _C.cut()
            return loss

        with torch.no_grad():
            prepare(example_inputs, example_targets)
        return step
