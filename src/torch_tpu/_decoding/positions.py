"""Finds for how many steps a model's Python will take the same path.

The position reaches Python as the sizes of tensors that grow, and as the counters of the cache. One
step notes every size that is asked for. In the next, those that have changed are given as `Moving`
numbers, which know their slope. Each comparison of one then bounds the steps for which it comes out
the same, and arithmetic that is not linear makes the step impossible to replay.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FAR = 1 << 40
_SIZES = {"shape", "size", "numel", "nelement"}
# These clamp their whole numbers to the sizes of their tensor.
_CLAMPING = {"__getitem__", "__setitem__", "triu", "triu_", "tril", "tril_", "diagonal", "narrow"}
# And what these give does not follow a size in a straight line.
_DIVIDING = {"__len__", "split", "chunk", "tensor_split", "unfold", "roll", "interpolate", "unbind"}


class Horizon:
    """The first and the last step, counted from the one that was watched, that go as it did."""

    def __init__(self) -> None:
        self.first, self.last = -_FAR, _FAR
        self.obstacle = ""

    def keep_sign(self, value: float, slope: int) -> None:
        if slope == 0:
            return
        room = max(int(-(-abs(value) // abs(slope))) - 1, 0) if abs(value) < _FAR else _FAR
        if value * slope <= 0:
            self.last = min(self.last, room)
        if value * slope >= 0:
            self.first = max(self.first, -room)


def plain(number: Any) -> Any:
    return int.__add__(number, 0) if isinstance(number, Moving) else number


def _slope(number: Any) -> int:
    return number.slope if isinstance(number, Moving) else 0


class Moving(int):
    slope: int
    horizon: Horizon

    @staticmethod
    def of(value: int, slope: int, horizon: Horizon) -> int:
        if slope == 0:
            return value
        number = Moving(value)
        number.slope, number.horizon = slope, horizon
        return number

    def __neg__(self) -> int:
        return Moving.of(-plain(self), -self.slope, self.horizon)

    def __abs__(self) -> int:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        self.horizon.obstacle = "its Python takes int() of the position"
        return int(plain(self))

    def __float__(self) -> float:
        self.horizon.obstacle = "its Python takes the position as a float"
        return float(plain(self))

    __hash__ = int.__hash__


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Moving, Any], Any]:
    def method(self: Moving, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        self.horizon.keep_sign(plain(self) - plain(other), self.slope - _slope(other))
        return compare(plain(self), plain(other))

    return method


def _arithmetic(name: str, is_reflected: bool) -> Callable[[Moving, Any], Any]:
    function: Any = divmod if name == "divmod" else getattr(operator, f"__{name}__")

    def method(self: Moving, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        a, b = (other, self) if is_reflected else (self, other)
        value = function(plain(a), plain(b))
        if isinstance(other, int) and name in ("add", "sub"):
            return Moving.of(value, function(_slope(a), _slope(b)), self.horizon)
        if isinstance(other, int) and name == "mul" and not isinstance(other, Moving):
            return Moving.of(value, self.slope * other, self.horizon)
        self.horizon.obstacle = f"its Python takes {name} of the position"
        return value

    return method


for _name in ("lt", "le", "eq", "ne", "gt", "ge"):
    setattr(Moving, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in "add sub mul floordiv truediv mod divmod pow and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Moving, f"__{_name}__", _arithmetic(_name, is_reflected=False))
    setattr(Moving, f"__r{_name}__", _arithmetic(_name, is_reflected=True))


def _whole_numbers(items: Any) -> Iterator[int]:
    for item in items:
        if isinstance(item, slice):
            yield from _whole_numbers((item.start, item.stop))
        elif isinstance(item, tuple | list):
            yield from _whole_numbers(item)
        elif isinstance(item, int):
            yield item


def _has_step(index: Any) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return any(isinstance(x, slice) and x.step not in (None, 1) for x in items)


class PositionWatch(TorchFunctionMode):
    def __init__(self, earlier: list[int]) -> None:
        """`earlier` are the `sizes` of the step before, or empty."""
        super().__init__()
        self.sizes: list[int] = []
        self.horizon = Horizon()
        self._earlier = earlier

    def follows_earlier(self) -> bool:
        return len(self.sizes) == len(self._earlier)

    def _note(self, size: int) -> int:
        index = len(self.sizes)
        self.sizes.append(size)
        slope = size - self._earlier[index] if index < len(self._earlier) else 0
        return Moving.of(size, slope, self.horizon)

    def _bound(self, name: str, x: torch.Tensor, arguments: tuple[Any, ...]) -> None:
        """Keeps the order of every number and every size, whichever belong together."""
        sizes = [self._note(size) for size in x.shape]
        numbers = list(_whole_numbers(arguments[:1] if name == "__setitem__" else arguments))
        for number in numbers:
            for size in (0, *sizes):
                self.horizon.keep_sign(plain(number) - plain(size), _slope(number) - _slope(size))
                self.horizon.keep_sign(plain(number) + plain(size), _slope(number) + _slope(size))
        if (
            name.endswith("item__")
            and _has_step(arguments[0])
            and any(map(_slope, sizes + numbers))
        ):
            self.horizon.obstacle = "it slices with a step where sizes follow the position"

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        if name in _SIZES:
            is_one = isinstance(result, int)
            return self._note(result) if is_one else torch.Size(map(self._note, result))
        if name in _CLAMPING and args:
            self._bound(name, args[0], (*args[1:], *(kwargs or {}).values()))
        elif name in _DIVIDING and args:
            if _slope(self._note(_divided_size(name, args, kwargs or {}))):
                self.horizon.obstacle = f"it calls {name} along a size that follows the position"
        elif getattr(result, "is_cpu", False) and any(map(_slope, _whole_numbers(args))):
            self.horizon.obstacle = "it puts the position into a tensor on the host"
        return result


def _divided_size(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The size along which one of `_DIVIDING` works, or all the elements if that is not plain."""
    x = args[0]
    place = {"split": 2, "chunk": 2, "tensor_split": 2, "unfold": 1, "unbind": 1, "__len__": 1}
    if name not in place:
        return int(x.numel())
    dim = args[place[name]] if len(args) > place[name] else kwargs.get("dim", 0)
    return int(x.size(dim) if isinstance(dim, int) and "dimension" not in kwargs else x.numel())
