"""Runs one workload on one system for `peers.py`: a step for each line of input.

usage: worker.py WORKLOAD SYSTEM FILE. The result of the first step is saved to FILE.
"""

import json
import os
import pathlib
import sys
import time

import numpy
import torch
from torch.utils.flop_counter import FlopCounterMode
from workloads import SYSTEMS, WORKLOADS


def peak_megabytes() -> int:
    """`getrusage` would count the peak of the parent process too."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) >> 10


def main(name: str, system_name: str, result_file: str) -> None:
    # Libraries print too.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    system = SYSTEMS[system_name]
    torch.manual_seed(0)
    workload = WORKLOADS[name](system)
    for number, request in enumerate(sys.stdin):
        if request.strip() == "count":
            with FlopCounterMode(display=False) as counter:
                workload.step()
            flops = counter.get_total_flops() / workload.units
            print(json.dumps({"flops": flops, "bytes": workload.least_bytes}), file=replies)
            continue
        start = time.perf_counter()
        result = workload.step()
        system.end_step()
        result = result.cpu()
        if system.device == "tpu":
            # A loss is ready before the optimiser has finished.
            torch.tpu.synchronize()
        seconds = time.perf_counter() - start
        if number == 0:
            numpy.save(result_file, (result.float() if result.is_floating_point() else result))
        if system.device == "tpu":
            assert torch.tpu.metrics()["cpu_fallbacks"] == 0
        reply = {"seconds": seconds, "units": workload.units, "mb": peak_megabytes()}
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
