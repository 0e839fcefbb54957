"""Keeps loadable the pickles that name a part of `torch.tpu` by a module that has since moved."""

import importlib
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

MOVED = {
    "torch_tpu._device": "torch_tpu._api.device",
    "torch_tpu._memory": "torch_tpu._api.memory",
    "torch_tpu._planner.api": "torch_tpu._api.planner",
    "torch_tpu._public": "torch_tpu._api.submodules",
    "torch_tpu._public.pallas": "torch_tpu._api.submodules.pallas",
    "torch_tpu._random": "torch_tpu._api.random",
    "torch_tpu._streams": "torch_tpu._api.streams",
}


class _Importer:
    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> Any:
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader) if name in MOVED else None

    def create_module(self, spec: Any) -> None:
        """Asks for the usual empty module, which `exec_module` then replaces."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def install() -> None:
    # First, or the old name of a submodule would load a second copy from the new package's folder.
    sys.meta_path.insert(0, _Importer())
