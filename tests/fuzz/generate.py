"""Grows a program one random statement at a time, keeping those that the CPU finds well defined."""

import random

from .program import RELOADS, Program, is_well_defined, run

# x and y stand for tensors, d and e for axes of x, k for a small number, and t for a dtype.
VIEWS = (
    "{x}.transpose({d}, {e})",
    "{x}.select({d}, {k})",
    "{x}.select({d}, n - 2)",
    "{x}.narrow({d}, {k}, {x}.size({d}) - {k})",
    "{x}.narrow({d}, 0, {x}.size({d}) - 1)",
    "{x}[..., {k}::2]",
    "{x}[{k}:m]",
    "{x}.unsqueeze({d})",
    "{x}.flatten()",
    "{x}.view(-1, m)",
    "{x}.reshape(2, -1)",
    "{x}.diagonal({k} - 1, {d}, {e})",
    "{x}.expand(2, *{x}.shape)",
    "{x}.unfold({d}, 2, 1)",
    "{x}.as_strided((2, 2), ({k}, 1), {k})",
    "{x}.chunk(2, {d})[-1]",
    "{x}.detach()",
)
VALUES = (
    "{x} + {y}",
    "{x} * {y}",
    "{x} - n",
    "{x} % 3",
    "{x} > {k}",
    "{x}.to({t})",
    "{x}.clone()",
    "{x}.contiguous()",
    "{x}.relu()",
    "{x}.sum({d})",
    "{x}.sum()",
    "{x}.any({d})",
    "{x}.detach().amax({d}, keepdim=True)",
    "{x}.argmin({d})",
    "{x}.cumsum({d})",
    "{x}.flip({d})",
    "{x}.roll({k}, {d})",
    "{x}.tril({k} - 1)",
    "{x}.repeat_interleave(2, {d})",
    "{x}.sort(dim={d}, stable=True)[{k} % 2]",
    "{x} @ {y}.mT",
    "{x}[{y} > 0]",
    "{x}[{y}.long() % {x}.size(0)]",
    "{x}.gather({d}, {y}.long() % {x}.size({d}))",
    "torch.cat([{x}, {y}], {d})",
    "torch.where({x} > {y}, {x}, {k})",
    "torch.nn.functional.pad({x}, ({k}, 1))",
)
WRITES = (
    "target({x}).add_(source({y}))",
    "target({x}).mul_(source({y}))",
    "target({x}).copy_(source({y}))",
    "target({x}).sub_({k})",
    "target({x}).neg_()",
    "target({x}).clamp_(-1, {k})",
    "target({x}).masked_fill_({y} > 0, {k})",
    "target({x})[1:] = source({x}[:-1])",
    "target({x})[{k}] = source({y})",
    "target({x}).index_add_({d}, torch.arange({x}.size({d}), device=device) // 2, {x}.clone())",
    "target({x}).index_put_(({y}.long() % {x}.size(0),), {x}.new_ones(()), accumulate=True)",
    "torch.add(source({x}), source({y}), out=target({x}))",
    "{x}.fill_({k})",
    "{x}.transpose_({d}, {e})",
)
OTHERS = ("read({x})", "read({x}.sum())", "{x}.sum().backward(retain_graph=True)", "{x} = None")
# Turn i of a loop. It keeps the shape of x, and a layer brings weights of its own.
TURNS = (
    "{x} = {x} * make({x}.shape, {x}.dtype).sign() + 0",
    "{x} = ({x} + {y}.flatten()[i % {y}.numel()].to({x}.dtype)) % 5",
    "{x} = ({x} @ make(({x}.size(-1),) * 2, {x}.dtype)).detach() % 3",
    "{x} = ({x} + {x}.sum({d}, keepdim=True, dtype={x}.dtype)).detach() % 3",
    "{x} = {x}.roll(1, {d}) if i % 3 else {x}.flip({e})",
    "{x} = torch.where({x} > i % 3, {x} - 1, {x} + 1)",
    "{x} = {x}.sort(dim={d}, descending=i % 2 == 0, stable=True)[0]",
    "{x} = {x}.gather({d}, {x}.detach().long() % {x}.size({d}))",
    "{x} = {x}.transpose({d}, {e}).clone().transpose({d}, {e})",
    "target({x})[i % len({x})] = source({x}[(i + {k}) % len({x})].clone())",
    "target({x})[..., i % {x}.size(-1)].add_(i % 2).remainder_(4)",
    "target({y}).neg_()",
)
# Each fails before it writes anything to w, which is a part of x.
MISTAKES = (
    "{y}.flatten()[beyond({y})]",
    "w.copy_({y}.detach().flatten()[beyond({y})].sum())",
    "w.mul_({y}.detach().take(beyond({y})).sum().to(w.dtype)); w.mul_(w.clone())",
    "w.masked_fill_(beyond({y})[0] // beyond({y}).sub(beyond({y}))[0] != 7, 1)",
    "w.index_put_((beyond(w),), w.new_ones(()))",
    "w.index_fill_({d}, beyond(w), 1)",
    "torch.maximum(w, {y}.detach().flatten().gather(0, beyond({y}))[0].to(w.dtype), out=w)",
)
PARTS = ("{x}.data", "{x}.data", "{x}.data[..., {k}:]", "{x}.data.transpose({d}, {e})")
DTYPES = ("float32", "float64", "bfloat16", "float16", "int64", "int32", "int16", "bool")
SHAPES = ("n, m", "n, m", "m, n", "2, n, m", "m", "n, n", "4, m")
MODES = ("DEFER_AND_FUSE",) * 8 + ("DEFER_NEVER", "DEFER_NEVER_AND_LAUNCH_BLOCKING")
COMPILED_SHARE, LOOP_SHARE, THREADED_SHARE = 0.02, 0.015, 0.1
MISTAKE_SHARE, RELOAD_SHARE = 0.04, 0.03


def loop(rng, fill, x, name):
    """Long enough to be split into blocks. It may keep what each turn gave."""
    body = [fill(rng.choice(TURNS)) for _ in range(rng.randint(1, 4))]
    keeps = rng.random() < 0.3
    lines = [f"for i in range({rng.choice([25, 40, 70, 150])}):", *(f"    {line}" for line in body)]
    if keeps:
        lines = [
            f"{name} = []",
            *lines,
            f"    {name}.append({x}.clone())",
            f"{name} = torch.stack({name})",
        ]
    return "\n".join(lines)


def statement(rng, tensors, name, program):
    # Recent tensors are likelier, so that views stack up.
    x, y = (tensors[-1 - min(int(rng.expovariate(0.4)), len(tensors) - 1)] for _ in "xy")

    def fill(template):
        d, e, t = rng.choice([0, 1, -1]), rng.choice([0, 1, -1]), f"torch.{rng.choice(DTYPES)}"
        return template.format(x=x, y=y, d=d, e=e, k=rng.randrange(3), t=t)

    if rng.random() < LOOP_SHARE:
        return loop(rng, fill, x, name)
    if not program.compiled and rng.random() < MISTAKE_SHARE:
        part, mistake = fill(rng.choice(PARTS)), fill(rng.choice(MISTAKES))
        return f"with caught(target({part}), {rng.randrange(3)}) as w:\n    {mistake}"
    if not program.compiled and rng.random() < RELOAD_SHARE:
        return f"{name} = reloaded({x}.detach(), {rng.choice(list(RELOADS))!r})"
    templates = rng.choices([VIEWS, VALUES, WRITES, OTHERS], [3, 3, 4, 1])[0]
    text = fill(rng.choice(templates))
    if program.threaded and " = " not in text and rng.random() < 0.4:
        text = f"elsewhere(lambda: {text})"
    return f"{name} = {text}" if templates in (VIEWS, VALUES) else text


def generate(seed):
    rng = random.Random(seed)
    sizes = [(rng.randint(2, 7), rng.randint(2, 7)) for _ in range(rng.choice([1, 1, 3]))]
    program = Program([], sizes, rng.choice(MODES), rng.random() < COMPILED_SHARE)
    program.threaded = not program.compiled and rng.random() < THREADED_SHARE
    for name in "ab":
        shape, dtype = rng.choice(SHAPES), rng.choice(DTYPES[:1] * 6 + DTYPES)
        learns = ".requires_grad_()" if dtype == "float32" and rng.random() < 0.3 else ""
        program.lines.append(f"{name} = make(({shape},), torch.{dtype}){learns}")
    length = rng.randint(5, 16)
    for attempt in range(3 * length):
        tensors = list(run(program, "cpu", sizes[0])[1])
        if len(program.lines) == length or not tensors:
            break
        line = statement(rng, tensors, f"x{attempt}", program)
        longer = program.with_lines([*program.lines, line])
        if is_well_defined(longer):
            program = longer
    return program
