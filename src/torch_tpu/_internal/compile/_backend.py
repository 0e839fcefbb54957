import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_tpu._compile import backend


@dataclasses.dataclass(frozen=True)
class TpuBackend:
    """The backend "tpu" of torch.compile. Sizes may change whatever `dynamism` says."""

    debug: bool = False
    dynamism: bool = False
    enable_serialization: bool = True

    def __call__(
        self,
        graph: torch.fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        if self.debug:
            print(graph.print_readable(print_output=False), file=sys.stderr)
        options = {"serializable": self.enable_serialization, **(options or {})}
        return backend(graph, example_inputs, mode=mode, options=options)
