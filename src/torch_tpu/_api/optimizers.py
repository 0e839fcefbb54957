"""Optimisers that keep no state. A step updates the tensors of a ParamGroup, and returns it."""

import abc
import dataclasses
import types
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim._muon import DEFAULT_A, DEFAULT_B, DEFAULT_C, DEFAULT_NS_STEPS, EPS, muon

_Named = dict[str, Tensor]


@dataclasses.dataclass
class ParamGroup:
    """Each is by the names of the parameters, or empty if the optimiser does not use it."""

    params: _Named
    opt_state_m: _Named = dataclasses.field(default_factory=dict)
    opt_state_v: _Named = dataclasses.field(default_factory=dict)
    opt_steps: _Named = dataclasses.field(default_factory=dict)
    opt_state_max_v: _Named = dataclasses.field(default_factory=dict)


torch.utils._pytree.register_dataclass(ParamGroup)


class Optimizer(abc.ABC):
    """Hyperparameters are fixed when it is made, since a traced step holds them as constants."""

    ParamGroup: ClassVar[type[Any]] = ParamGroup

    def __init__(self, lr: float = 1e-3, weight_decay: float = 0.0, **others: Any) -> None:
        self._defaults = {"lr": lr, "weight_decay": weight_decay, **others}
        for name in ("lr", "weight_decay", "momentum", "eps"):
            if isinstance(value := self._defaults.get(name), (int, float)) and not value >= 0:
                raise ValueError(f"Invalid {name} value: {value}")

    @property
    def defaults(self) -> Mapping[str, Any]:
        return types.MappingProxyType(self._defaults)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_defaults"][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}") from None

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self).get("_defaults", ()):
            raise AttributeError(f"{name} is fixed; make another {type(self).__name__}")
        super().__setattr__(name, value)

    @abc.abstractmethod
    def init_param_group(self, params: Mapping[str, Tensor] | torch.nn.Module) -> Any:
        """The parameters themselves, with the state before a first step."""

    @abc.abstractmethod
    def step(self, param_group: Any, grads: Mapping[str, Tensor | None]) -> Any:
        """A parameter with no gradient stays as it is."""

    def __call__(self, param_group: Any, grads: Mapping[str, Tensor | None]) -> Any:
        return self.step(param_group, grads)


# These choose among PyTorch's kernels. Here every choice gives the same fused program.
_HINTS = ("foreach", "fused", "capturable", "has_sparse_grad", "has_complex")


class _ByParameter(Optimizer):
    def __init__(self, kept: list[str], keywords: dict[str, Any], **hyperparameters: Any) -> None:
        for name, value in keywords.items():
            if name not in (*_HINTS, "grad_scale", "found_inf", "differentiable"):
                raise TypeError(f"{type(self).__name__} got an unexpected argument {name!r}")
            if name == "differentiable" and value:
                raise NotImplementedError("a step is not differentiable; use torch.optim for that")
        super().__init__(**hyperparameters | {"grad_scale": None, "found_inf": None} | keywords)  # type: ignore[arg-type]
        self._kept = kept

    def init_param_group(self, params: Mapping[str, Tensor] | torch.nn.Module) -> ParamGroup:
        named: _Named = dict(
            params.named_parameters() if isinstance(params, torch.nn.Module) else params
        )
        dtype = torch.bfloat16 if self.defaults.get("use_bfloat16_moments") else None
        moments = {
            kind: {name: torch.zeros_like(x, dtype=dtype) for name, x in named.items()}
            for kind in self._kept
        }
        steps = {name: torch.zeros((), device=x.device) for name, x in named.items()}
        return ParamGroup(named, opt_steps=steps, **moments)

    @torch.no_grad()
    def step(self, param_group: ParamGroup, grads: Mapping[str, Tensor | None]) -> ParamGroup:
        if unknown := grads.keys() - param_group.params.keys():
            raise KeyError(f"there are gradients of {sorted(unknown)}, which are no parameters")
        for name, grad in grads.items():
            if grad is None:
                continue
            fields = ("params", "opt_steps", *self._kept)
            stored = [getattr(param_group, field)[name] for field in fields]
            # Narrow parameters and moments are rounded once, when they are stored.
            dtype = torch.promote_types(stored[0].dtype, torch.float32)
            x, steps, *moments = (each.to(dtype) for each in stored)
            grad = grad.to(dtype) if self.grad_scale is None else grad.to(dtype) / self.grad_scale
            grad = -grad if self.defaults.get("maximize") else grad
            x, *moments = self._update(x, grad, steps + 1, *moments)
            for old, new in zip(stored, (x, steps + 1, *moments), strict=True):
                old.copy_(new if self.found_inf is None else new.where(self.found_inf == 0, old))
        return param_group

    @abc.abstractmethod
    def _update(self, x: Tensor, grad: Tensor, step: Tensor, *moments: Tensor) -> list[Tensor]:
        """The new parameter and moments."""


class AdamW(_ByParameter):
    def __init__(
        self,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        use_bfloat16_moments: bool = True,
        amsgrad: bool = False,
        maximize: bool = False,
        **keywords: Any,
    ) -> None:
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise ValueError(f"Invalid beta parameters: {beta1} and {beta2}")
        super().__init__(
            ["opt_state_m", "opt_state_v", *(["opt_state_max_v"] if amsgrad else [])],
            keywords,
            lr=lr,
            weight_decay=weight_decay,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            use_bfloat16_moments=use_bfloat16_moments,
            amsgrad=amsgrad,
            maximize=maximize,
        )

    def _update(self, x: Tensor, grad: Tensor, step: Tensor, *moments: Tensor) -> list[Tensor]:
        m = moments[0].lerp(grad, 1 - self.beta1)
        v = moments[1].lerp(grad * grad, 1 - self.beta2)
        highest = [torch.maximum(each, v) for each in moments[2:]]
        scale = ([v, *highest][-1] / (1 - self.beta2**step)).sqrt() + self.eps
        change = m / (1 - self.beta1**step) / scale
        return [x * (1 - self.lr * self.weight_decay) - self.lr * change, m, v, *highest]


class Sgd(_ByParameter):
    def __init__(
        self,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        **keywords: Any,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(
            ["opt_state_m"] if momentum else [],
            keywords,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )

    def _update(self, x: Tensor, grad: Tensor, step: Tensor, *moments: Tensor) -> list[Tensor]:
        grad = grad + self.weight_decay * x if self.weight_decay else grad
        if not moments:
            return [x - self.lr * grad]
        m = grad.where(step == 1, self.momentum * moments[0] + (1 - self.dampening) * grad)
        return [x - self.lr * (grad + self.momentum * m if self.nesterov else m), m]


class Muon(_ByParameter):
    """For matrices alone, as `torch.optim.Muon` is."""

    def __init__(
        self,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (DEFAULT_A, DEFAULT_B, DEFAULT_C),
        eps: float = EPS,
        ns_steps: int = DEFAULT_NS_STEPS,
        adjust_lr_fn: str | None = None,
        use_bfloat16_moments: bool = False,
        **keywords: Any,
    ) -> None:
        if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"Adjust learning rate function {adjust_lr_fn} is not supported")
        self._own: dict[str, Any] = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(
            ["opt_state_m"], keywords, use_bfloat16_moments=use_bfloat16_moments, **self._own
        )

    def _update(self, x: Tensor, grad: Tensor, step: Tensor, *moments: Tensor) -> list[Tensor]:
        x, m = x.clone(), moments[0].clone()
        muon([x], [grad], [m], has_complex=x.is_complex(), **self._own)
        return [x, m]
