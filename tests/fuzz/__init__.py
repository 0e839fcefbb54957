"""A differential fuzzer: random programs must give on the device exactly what they do on the CPU.

A program is a list of Python statements. Its values are small whole numbers, which every dtype
holds exactly, so no tolerance is needed.
"""

import warnings

import torch
from support import block_metrics, metric

from .generate import generate
from .program import failure, shrink


def check(seed):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    program = generate(seed)
    before = block_metrics()["launches"] - metric("executions")
    problem = failure(program)
    if problem:
        print(f"Seed {seed}: {problem}\n{shrink(program)}\n", flush=True)
        return ["failed"]
    in_blocks = block_metrics()["launches"] - metric("executions") > before
    kinds = {"compiled": program.compiled, "threaded": program.threaded, "in blocks": in_blocks}
    kinds["with a mistake"] = any("caught" in line for line in program.lines)
    kinds["serialised"] = any("reloaded" in line for line in program.lines)
    return ["agreed", *filter(kinds.get, kinds)]
