"""Makes a dry run of a step, compiles its programs, and adds up what they need."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import gc
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

from torch_tpu import _C, _registration
from torch_tpu._api.memory import memory_allocated
from torch_tpu._planner import stand_ins, targets
from torch_tpu._planner.report import Collective, Memory, Plan
from torch_tpu._planner.targets import Target

Figures = dict[str, float]

_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "send")
# libtpu compiles mostly on one thread, and takes gigabytes for a large program.
_COMPILES_AT_ONCE = 2

# For kernels that ask which chip they are exported for.
current_target: Target | None = None


@dataclasses.dataclass(frozen=True)
class Job:
    step: Callable[..., Any]
    arguments: tuple[Any, ...]
    prepare: Callable[..., Any] | None
    # How many of a target's devices take part. Any others would hold copies of these.
    ranks: Callable[[Target], int]
    progress: bool

    def say(self, text: str) -> None:
        if self.progress:
            print(f"torch_tpu: {text}", file=sys.stderr, flush=True)


@dataclasses.dataclass(frozen=True)
class NotedStep:
    weights: int
    optimizer_state: int
    kept: int
    # Each execution's program, and the bytes on the device as it starts.
    runs: list[tuple[int, int]]
    fallbacks: list[str]
    guesses: int


@contextlib.contextmanager
def dry_run(target: Target, job: Job) -> Iterator[None]:
    global current_target
    ranks = job.ranks(target)
    if ranks > 1 and dist.is_initialized():
        raise RuntimeError("plan makes a process group of its own, but there already is one")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(_C.device_count()), device_type="tpu"))
        _C.begin_dry_run(ranks)
        stack.callback(_C.end_dry_run)
        if job.prepare and not dist.is_initialized():
            # Each process group wraps the hook in one that names the rank.
            stack.callback(setattr, sys, "excepthook", sys.excepthook)
            dist.init_process_group("tpu:tpu_dist", store=HashStore(), rank=0, world_size=ranks)
            stack.callback(dist.destroy_process_group)
        # What is still pending would otherwise be launched in earnest.
        stack.callback(_C.cut)
        stack.callback(gc.collect)
        current_target = target
        try:
            yield
        finally:
            current_target = None


def note_step(job: Job) -> NotedStep:
    """Of the second step, since the first makes optimiser states and caches."""
    gc.collect()
    before = memory_allocated()
    step, *arguments = stand_ins.copy_to_device((job.step, *job.arguments))
    if job.prepare:
        prepared = job.prepare(*arguments)
        if prepared is not None:
            arguments = list(prepared) if isinstance(prepared, tuple | list) else [prepared]
    step(*arguments)
    gc.collect()
    kept = memory_allocated() - before
    _C.take_dry_run_log()
    result = step(*arguments)
    _C.cut()
    del result
    runs, fallbacks, guesses = _C.take_dry_run_log()

    things = list(stand_ins.reachable((step, arguments)))
    modules = [x for x in things if isinstance(x, torch.nn.Module)]
    states = [list(x.state.values()) for x in things if isinstance(x, torch.optim.Optimizer)]
    return NotedStep(
        weights=stand_ins.bytes_on_device(x for m in modules for x in m.parameters(recurse=False)),
        optimizer_state=stand_ins.bytes_on_device(stand_ins.reachable(states)),
        kept=kept,
        runs=[(program, resident - before) for program, resident in runs],
        fallbacks=sorted(fallbacks),
        guesses=guesses,
    )


def held(figures: Figures) -> float:
    """The bytes of a program's arguments and results."""
    return figures["arguments"] + figures["results"] - figures["aliased"]


def _compile(program: int, target: Target, traced: Figures) -> Figures:
    try:
        return traced | _C.compile_noted(program, target.name)
    except torch.OutOfMemoryError as error:
        if "CompileTimeHbmOom" not in str(error):
            raise
        said = re.search(r"\(([\d.]+)([GT])\) exceeds", str(error))
        needed = (
            float(said[1]) * {"G": 2**30, "T": 2**40}[said[2]] if said else target.device.memory
        )
        return traced | {"temporaries": max(needed - held(traced), 0), "refused": 1}


def compile_all(job: Job, target: Target, traced: dict[int, Figures]) -> dict[int, Figures]:
    start = time.monotonic()
    pool = concurrent.futures.ThreadPoolExecutor(_COMPILES_AT_ONCE)
    try:
        futures = {i: pool.submit(_compile, i, target, each) for i, each in traced.items()}
        while left := concurrent.futures.wait(futures.values(), timeout=10).not_done:
            job.say(
                f"compiled {len(futures) - len(left)} of {len(futures)} programs for {target.name} "
                f"in {time.monotonic() - start:.0f} s"
            )
        return {i: future.result() for i, future in futures.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def _memory_at_peak(
    step: NotedStep, traced: dict[int, Figures], compiled: dict[int, Figures]
) -> Memory:
    def use(run: tuple[int, int]) -> tuple[float, float]:
        plain, real = traced[run[0]], compiled[run[0]]
        added = max(held(real) - held(plain), 0) + real.get("temporaries", 0) + real.get("code", 0)
        return run[1] + plain["results"] - plain["aliased"], added

    tensors, added = max(map(use, step.runs), key=sum, default=(0, 0))
    cache = max(step.kept - step.weights - step.optimizer_state, 0)
    between = max(tensors - step.weights - step.optimizer_state - cache, 0)
    return Memory(step.weights, step.optimizer_state, cache, int(between), int(added))


def plan_on(job: Job, target: Target) -> Plan:
    job.say(f"tracing for {target.name}")
    with dry_run(target, job):
        step = note_step(job)
        counts = collections.Counter(program for program, _ in step.runs)
        described = {program: _C.describe_noted(program) for program in counts}
        figures = traced = {program: each[0] for program, each in described.items()}
        may_fit = _memory_at_peak(step, traced, traced).peak <= target.device.memory
        if is_compiled := may_fit and "tpu" in _registration.find_plugins():
            figures = compile_all(job, target, traced)
        elif may_fit:
            figures = {i: x | {"temporaries": _C.estimate_noted(i)} for i, x in traced.items()}

    collectives: dict[str, Collective] = {}
    flops = moved = seconds = 0.0
    for program, count in counts.items():
        own = figures[program]
        # XLA's count is of a loop's body once, and has gathers and slices read whole operands.
        touched = traced[program]["arguments"] + traced[program]["results"] - own["aliased"]
        accessed = own.get("accessed", touched)
        flops += count * own["flops"]
        moved += count * accessed
        seconds += count * max(
            own["flops"] / target.device.flops_per_second,
            min(accessed, touched) / target.device.bytes_per_second,
        )
        for kind, size in described[program][1]:
            so_far = collectives.get(_COLLECTIVES[kind], Collective(0, 0))
            collectives[_COLLECTIVES[kind]] = Collective(
                so_far.count + count, so_far.bytes + count * size
            )
    memory = _memory_at_peak(step, traced, figures)
    refused = any("refused" in each for each in figures.values())
    return Plan(
        target=target.name,
        fits=memory.peak <= target.device.memory and not refused,
        memory=memory,
        chip_memory=target.device.memory,
        smallest_target=None,
        compiled=is_compiled,
        programs=len(counts),
        executions=len(step.runs),
        flops=flops,
        bytes_moved=moved,
        collectives=collectives,
        fallbacks=step.fallbacks,
        guessed_reads=step.guesses,
        estimated_seconds=seconds,
        estimated=may_fit and not is_compiled,
    )


def plan_job(job: Job, target: Target, job_for: Callable[[Target], Job] | None = None) -> Plan:
    """`job_for` lays the same work out for another target, or raises ValueError."""
    plan = plan_on(job, target)
    if plan.fits:
        return plan
    # However it is divided, the weights and the optimiser's state must be somewhere.
    least = plan.memory.weights + plan.memory.optimizer_state
    for other in targets.larger_than(target):
        with contextlib.suppress(ValueError):
            moved = job_for(other) if job_for else job
            ranks = moved.ranks(other)
            if ranks == job.ranks(target) == 1 and job_for is None:
                promising = plan.memory.peak <= other.device.memory
            else:
                promising = least <= ranks * other.device.memory
            if promising and plan_on(moved, other).fits:
                return dataclasses.replace(plan, smallest_target=other.name)
    return plan
