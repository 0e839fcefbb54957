"""A model with its inputs, and what is computed from it on each device."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

Results = dict[str, torch.Tensor]

MOST_PARAMETERS = 80_000_000
# The prompt, a step at its exact size, and a padded one.
_NEW_TOKENS = 3


def build(make: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    with torch.device("meta"):
        count = sum(each.numel() for each in make().parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = make().float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            # Gates that start at zero would hide whatever lies behind them.
            if not parameter.any():
                parameter.normal_(0, 0.02)
    return model


def _tensors(output: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(output, torch.Tensor):
        yield name, output
    elif isinstance(output, Mapping):
        for key, value in output.items():
            yield from _tensors(value, f"{name}.{key}")
    elif isinstance(output, list | tuple):
        for index, value in enumerate(output):
            yield from _tensors(value, f"{name}[{index}]")


class _HostRandomness(TorchDispatchMode):
    """Gives a model that draws numbers even in evaluation the CPU's."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        device = kwargs.get("device") or getattr(args[0] if args else None, "device", None)
        is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        if not is_random or device is None or device.type != "tpu":
            return op(*args, **kwargs)
        host_args, host_kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        result = op(*host_args, **host_kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        if op._schema.is_mutable:
            return args[0].copy_(result)
        return tree_map_only(torch.Tensor, lambda x: x.to(device), result)


@dataclasses.dataclass
class Subject:
    model: torch.nn.Module
    inputs: dict[str, Any]
    stages: tuple[str, ...] = ("forward",)
    is_random: bool = False
    _noise: torch.Generator = dataclasses.field(default_factory=torch.Generator)

    def run(self, device: str, jitter: float = 0) -> Results:
        """`jitter` disturbs each weight by that share, to learn how much rounding can matter."""
        model: Any = copy.deepcopy(self.model)
        if jitter:
            with torch.no_grad():
                for weight in model.parameters():
                    weight.mul_(1 + jitter * torch.randn(weight.shape, generator=self._noise))
        model.to(device)
        inputs = tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), self.inputs)
        torch.default_generator.manual_seed(0)
        state = torch.get_rng_state()
        with _HostRandomness() if self.is_random else contextlib.nullcontext():
            results = self._compute(model, inputs)
        self.is_random |= not torch.equal(state, torch.get_rng_state())
        return results

    def _compute(self, model: Any, inputs: dict[str, Any]) -> Results:
        with torch.set_grad_enabled("backward" in self.stages):
            results = dict(_tensors(model(**inputs), "forward"))
        if not results:
            raise ValueError("it gave no tensor")
        if "backward" in self.stages:
            outputs = [x for x in results.values() if x.requires_grad]
            # With equal weights, the gradient of a normalised output would be zero.
            noise = torch.Generator().manual_seed(0)
            weights = [torch.randn(x.shape, generator=noise).to(x) for x in outputs]
            torch.autograd.backward(outputs, weights)
            gradients = {name: weight.grad for name, weight in model.named_parameters()}
            results |= _tensors(gradients, "backward")
        results = {name: x.detach().cpu() for name, x in results.items()}
        if "generation" in self.stages:
            generated = model.generate(
                **{name: x for name, x in inputs.items() if not name.startswith("decoder_")},
                max_new_tokens=_NEW_TOKENS,
                min_new_tokens=_NEW_TOKENS,
                do_sample=False,
                num_beams=1,
                output_logits=True,
                return_dict_in_generate=True,
            )
            results |= {name: x.cpu() for name, x in _tensors(generated, "generation")}
        return results

    def run_all_that_the_cpu_can(self) -> Results:
        """Adds the stages that work there. The device has no say in which those are."""
        results = self.run("cpu")
        if any(x.isnan().any() for x in results.values()):
            raise ValueError("it gave NaN")
        can_generate = getattr(self.model, "can_generate", bool)()
        for stage in ("backward", "generation")[: 1 + can_generate]:
            wider = dataclasses.replace(self, stages=(*self.stages, stage))
            with contextlib.suppress(Exception):
                results = wider.run("cpu")
                self.stages, self.is_random = wider.stages, wider.is_random
        return results
