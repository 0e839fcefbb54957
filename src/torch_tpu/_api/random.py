"""The default generators. Their state is on the host, so none of this starts the runtime."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_tpu import _C
from torch_tpu._api.index import Device, device_index


class _DefaultGenerators(Sequence[torch.Generator]):
    """Lazy, since the number of devices may still be set after torch is imported."""

    def __len__(self) -> int:
        return _C.device_count()

    def __getitem__(self, index: Any) -> Any:
        return tuple(map(_C.default_generator, range(len(self))))[index]


default_generators: Sequence[torch.Generator] = _DefaultGenerators()


def _generator(device: Device = None) -> torch.Generator:
    return default_generators[device_index(device)]


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in default_generators:
        generator.manual_seed(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: Device = "tpu") -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = "tpu") -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in default_generators]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
