"""`torch-tpu plan`."""

import argparse
import dataclasses
import os
import sys
import traceback

import torch

from torch_tpu import _registration
from torch_tpu._cli.arguments import positive

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def _dtype(text: str) -> torch.dtype:
    for name, short in _DTYPES.items():
        if text.strip().lower().removeprefix("torch.") in (name, short, short.replace("fp", "f")):
            dtype: torch.dtype = getattr(torch, name)
            return dtype
    raise argparse.ArgumentTypeError(f"expected one of {', '.join(_DTYPES)}, but got {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, a folder or a config.json")
    add("--target", default="v6e-1", help="a slice such as v6e-8 (default: v6e-1)")
    add("--batch", type=positive, default=1, help="sequences on the whole slice (default: 1)")
    add("--sequence", type=positive, default=1024, help="tokens in each (default: 1024)")
    add("--dtype", type=_dtype, default=torch.bfloat16, help="of the weights (default: bfloat16)")
    add("--train", action="store_true", help="plan a training step with AdamW, not decoding")
    add("--checkpointing", action="store_true", help="with --train, recompute each layer")
    add("--tensor", type=positive, metavar="N", help="shard the layers over N chips")
    add("--experts", type=positive, metavar="N", help="shard the experts over N chips")
    add(
        "--fsdp",
        action="store_true",
        help="shard the weights over the other chips, as --train does",
    )
    add("--json", action="store_true", help="print the plan for a program to read")


def run(options: argparse.Namespace) -> int:
    """Gives 0 if it fits, 1 if it does not, and 2 if there is no answer."""
    # On a TPU host, the chips are left to whoever has them.
    os.environ["TORCH_TPU_PLATFORM"] = "cpu"
    try:
        if not hasattr(torch, "tpu"):  # The host has a GPU, or the platform was "off".
            _registration.add_device()
        from torch_tpu._planner import planning, targets

        target = targets.find(options.target)
        if options.checkpointing and not options.train:
            raise ValueError("--checkpointing needs --train")
        from torch_tpu._planner import models

        shape = (
            "dtype",
            "batch",
            "sequence",
            "train",
            "checkpointing",
            "tensor",
            "experts",
            "fsdp",
        )
        request = models.Request(
            options.model,
            models.load_config(options.model),
            **{name: getattr(options, name) for name in shape},
        )
        plan = planning.plan_job(request.job(target), target, request.job)
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        print(f"torch-tpu plan: {error}; run: pip install --upgrade {package}", file=sys.stderr)
        return 2
    except (ValueError, RuntimeError) as error:
        print(f"torch-tpu plan: {error}", file=sys.stderr)
        return 2
    except Exception:
        # Python's own status would read as a verdict.
        traceback.print_exc()
        return 2
    plan = dataclasses.replace(plan, description=request.describe(target))
    print(plan.to_json() if options.json else plan)
    return 0 if plan.fits else 1
