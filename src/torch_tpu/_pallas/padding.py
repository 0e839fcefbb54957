"""The sizes for which a kernel is exported, where its author allows zeros after the elements."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_SMALLEST_BUCKET = 128


def _bucket(size: int) -> int:
    """Those of the program around it, so that both change at the same sizes."""
    power = max(1 << (size - 1).bit_length(), _SMALLEST_BUCKET)
    step = power // 8 if power > 4096 else power
    return -(-size // step) * step


class KernelPadding:
    def __init__(
        self, name: str, signature: inspect.Signature, dims: Mapping[str, int | Sequence[int]]
    ) -> None:
        if not isinstance(dims, Mapping):
            raise TypeError(
                f'{name}: expected padded_dims such as {{"x": 0, "y": (0, 1)}}, but got {dims!r}'
            )
        self._name, self._signature = name, signature
        self._dims = {key: [x] if isinstance(x, int) else list(x) for key, x in dims.items()}
        for key in self._dims.keys() - signature.parameters.keys():
            raise ValueError(
                f"{name}: padded_dims has {key!r}, but the parameters are "
                f"{', '.join(signature.parameters)}"
            )
        self._first_sizes: list[int] | None = None
        self._has_varied = False

    def widen(self, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Stand-ins for the arguments, or nothing while their sizes have never changed."""
        if not self._dims:
            return None
        bound = self._signature.bind(*args, **kwargs)
        sizes: list[int] = []
        for key in self._dims.keys() & bound.arguments.keys():
            stand_in = functools.partial(self._stand_in, key, sizes)
            bound.arguments[key] = tree_map_only(torch.Tensor, stand_in, bound.arguments[key])
        self._first_sizes = self._first_sizes or sorted(sizes)
        self._has_varied |= sorted(sizes) != self._first_sizes
        return (bound.args, bound.kwargs) if self._has_varied else None

    def _stand_in(self, key: str, seen: list[int], x: torch.Tensor) -> torch.Tensor:
        sizes = list(x.shape)
        for dim in self._dims[key]:
            if not -x.dim() <= dim < x.dim():
                raise IndexError(
                    f"{self._name}: padded_dims has {dim} for `{key}`, whose rank is {x.dim()}"
                )
            seen.append(x.size(dim))
            sizes[dim] = _bucket(sizes[dim])
        return torch.empty(sizes, dtype=x.dtype, device="meta")
