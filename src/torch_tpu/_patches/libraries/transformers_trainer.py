"""Puts the device's random state in Trainer's checkpoints, so that a run resumes exactly."""

import functools
import pathlib
from typing import Any

import torch

from torch_tpu._api import random


def _file(trainer: Any, folder: str) -> pathlib.Path:
    rank = f"_{trainer.args.process_index}" if trainer.args.world_size > 1 else ""
    return pathlib.Path(folder, f"rng_state_tpu{rank}.pth")


def adapt(module: Any) -> None:
    save, load = module.Trainer._save_rng_state, module.Trainer._load_rng_state

    @functools.wraps(save)
    def save_ours_too(self: Any, output_dir: str) -> None:
        save(self, output_dir)
        if self.args.device.type == "tpu":
            torch.save(random.get_rng_state(), _file(self, output_dir))

    @functools.wraps(load)
    def load_ours_too(self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        # A checkpoint from another device, or from an earlier release, has none.
        if checkpoint and self.args.device.type == "tpu" and _file(self, checkpoint).exists():
            random.set_rng_state(torch.load(_file(self, checkpoint), weights_only=True))

    module.Trainer._save_rng_state, module.Trainer._load_rng_state = save_ours_too, load_ours_too
