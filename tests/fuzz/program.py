"""Runs a program, judges it, and shrinks one that fails."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import io
import pickle
import textwrap

import torch
from support import EXACT, forget_programs

# The largest whole number below which bfloat16 has no gaps.
LARGEST = 256
HELPER, WORKERS = map(concurrent.futures.ThreadPoolExecutor, (1, 3))


@dataclasses.dataclass
class Program:
    lines: list[str]
    # The values of n and m with which it is run, one after the other.
    sizes: list[tuple[int, int]]
    mode: str
    compiled: bool
    # It is run on several threads at once, and hands some statements to yet another.
    threaded: bool = False

    def with_lines(self, lines):
        return dataclasses.replace(self, lines=lines)

    def __str__(self):
        head = f"# (n, m) in {self.sizes}, {self.mode}{', compiled' * self.compiled}"
        head += ", threaded" * self.threaded
        return "\n".join([head, *self.lines])


@functools.lru_cache(4)
def code_of(lines):
    """The first two lines make the inputs. The rest are a function of those."""
    names = dict.fromkeys(line.split(" = ")[0] for line in lines if " = " in line)
    results = "".join(f"{name!r}: {name}, " for name in names if name.isidentifier())
    body = textwrap.indent("".join(f"{line}\n" for line in lines[2:]), "    ")
    text = "\n".join([*lines[:2], "def body(a, b, n, m):", f"{body}    return {{{results}}}"])
    return compile(text, "<fuzz>", "exec")


def without_overlap(x):
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    assert places.unique().numel() == x.numel()
    return x


def saved(x, **options):
    torch.save(x, file := io.BytesIO(), **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=not options)


RELOADS = {
    "zip": saved,
    "legacy": functools.partial(saved, _use_new_zipfile_serialization=False),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    # On the CPU its storage would begin at the first element, which as_strided could tell.
    "dlpack": lambda x: torch.from_dlpack(x, copy=x.storage_offset() > 0),
}


@contextlib.contextmanager
def caught(reads, x, way):
    """Around a planted mistake. One way or another it is raised, and then no more."""
    waits = [torch.tpu.synchronize, lambda: x.new_ones(1).item(), lambda: repr(x.new_ones(2))]
    errors = 0
    try:
        yield x
    except (RuntimeError, IndexError):
        errors += 1
    for _ in range(3):
        try:
            waits[way]()
        except (RuntimeError, IndexError):
            errors += 1
    assert errors == 1, f"a mistake was raised {errors} times"
    reads.append(x.to("cpu", copy=True))


def run(program, device, size, careful=False, backend=None):
    """Gives what was read on the way, and the tensors that are left.

    A careful run refuses to write an element twice, and reads each source before it writes.
    """
    reads, numbers = [], torch.Generator().manual_seed(0)
    scope = {
        "torch": torch,
        "device": device,
        "n": size[0],
        "m": size[1],
        "make": lambda shape, to: torch.randint(-3, 4, shape, generator=numbers).to(device, to),
        "read": lambda x: reads.append(x.detach().to("cpu", copy=True)),
        "elsewhere": lambda function: HELPER.submit(function).result(),
        "caught": functools.partial(caught, reads),
        "beyond": lambda x: torch.tensor([x.numel() + 1000]).to(device),
        "reloaded": lambda x, way: RELOADS[way](x),
        "source": torch.clone if careful else lambda x: x,
        "target": without_overlap if careful else lambda x: x,
    }
    exec(code_of(tuple(program.lines)), scope)
    body = torch.compile(scope["body"], backend=backend) if backend else scope["body"]
    left = body(scope.pop("a"), scope.pop("b"), *size)
    return reads, {name: x for name, x in left.items() if x is not None}


def observe(*arguments, **options):
    reads, left = run(*arguments, **options)
    gradients = [x.grad for x in left.values() if x.is_leaf and x.grad is not None]
    return [*reads, *(x.detach().cpu() for x in (*left.values(), *gradients))]


def is_well_defined(program):
    """The CPU's result must not depend on the order in which it visits elements."""
    try:
        for size in program.sizes:
            plain, careful = observe(program, "cpu", size), observe(program, "cpu", size, True)
            assert all(map(torch.equal, plain, careful))
            assert all(x.numel() < 5000 and (x.double().abs() < LARGEST).all() for x in plain)
    except (AssertionError, RuntimeError, IndexError, NameError, TypeError, AttributeError):
        return False
    except ZeroDivisionError:  # A loop over the rows of an empty tensor.
        return False
    return True


def difference(program, device, backend):
    if backend:
        torch.compiler.reset()
    try:
        sizes = program.sizes * (3 if program.threaded else 1)
        each = WORKERS.map if program.threaded else map
        results = each(lambda size: observe(program, device, size, backend=backend), sizes)
        for size, actual in zip(sizes, list(results), strict=True):
            torch.testing.assert_close(actual, observe(program, "cpu", size), **EXACT)
        torch.tpu.synchronize()
    except Exception as error:
        with contextlib.suppress(Exception):
            torch.tpu.synchronize()
        return f"{type(error).__name__}: {str(error)[:400]}"
    return None


def failure(program):
    with torch.tpu.eager_mode(torch.tpu.EagerMode[program.mode]):
        problem = difference(program, "tpu", "tpu" if program.compiled else None)
    # PyTorch's own tracing does not handle every aliased write. That is no fault of a backend.
    if problem and program.compiled and difference(program, "cpu", "aot_eager"):
        return failure(dataclasses.replace(program, compiled=False))
    return problem


def simpler(program):
    yield dataclasses.replace(program, mode="DEFER_AND_FUSE", compiled=False)
    yield dataclasses.replace(program, threaded=False)
    for i in range(len(program.sizes) if len(program.sizes) > 1 else 0):
        yield dataclasses.replace(program, sizes=program.sizes[:i] + program.sizes[i + 1 :])
    for i in reversed(range(2, len(program.lines))):
        yield program.with_lines(program.lines[:i] + program.lines[i + 1 :])


def shrink(program):
    def still_fails(candidate):
        forget_programs()
        return candidate != program and is_well_defined(candidate) and failure(candidate)

    while smaller := next(filter(still_fails, simpler(program)), None):
        program = smaller
    return program
