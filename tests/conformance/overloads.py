"""Calls each ATen overload by itself, in forms that the op database never samples.

The arguments of an overload are adapted from the calls that the database makes of it or of its
relatives, or else guessed from its schema. The first few that the CPU takes are the samples.
"""

import collections
import contextlib
import functools
import itertools
import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from . import judge, operators, overload_samples

KERNEL_KEYS = (
    "PrivateUse1",
    "CPU",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeImplicitAutograd",
)
SAMPLES, DONORS = 2, 3


def has_kernel(name, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


ENTRIES = [
    name
    for name in sorted(
        each[6:] for each in torch._C._dispatch_get_all_op_names() if each.startswith("aten::")
    )
    if any(has_kernel(name, key) for key in KERNEL_KEYS)
    and not re.search(overload_samples.NOT_FOR_THIS_DEVICE, name)
]


def variants(name):
    return [("overload", "any")]


def overload_of(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def stem(name):
    packet = name.partition(".")[0].removeprefix("_foreach_").removeprefix("special_")
    return re.sub(r"(_copy|_functional)$", "", packet.strip("_"))


def copied(x, device="cpu"):
    if isinstance(x, torch.device):
        return torch.device(device)
    if isinstance(x, torch.UntypedStorage):
        return torch.UntypedStorage(len(x), device=device).copy_(x)
    return x.detach().to(device, copy=True) if isinstance(x, torch.Tensor) else x


class Harvest(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        known = self.calls[op.__name__.removesuffix(".default")]
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_telling = all(x.layout == torch.strided and x.numel() < 5000 for x in tensors)
        if len(known) < DONORS and is_telling and (not tensors or tensors[0].numel() > 1):
            names = (argument.name for argument in op._schema.arguments)
            known.append(tree_map(copied, dict(zip(names, args, strict=False)) | (kwargs or {})))
        return op(*args, **kwargs or {})


def watch(harvest, program):
    """Without autograd the composite ops are seen whole, and with it the backward ones."""
    with contextlib.suppress(Exception), torch.inference_mode(), harvest:
        program()
    with contextlib.suppress(Exception), harvest:
        result = tree_leaves(program())[0]
        result.backward(torch.ones_like(result))


@functools.cache
def harvested(device="cpu"):
    """For each stem, the arguments of some calls, by the overload that they went to."""
    harvest = Harvest()
    for program in overload_samples.programs(device):
        watch(harvest, program)
    for entry in operators.database.op_db if device == "cpu" else ():
        dtypes = [x for x in (torch.float32, torch.int64) if x in entry.supported_dtypes("cpu")]
        for dtype in dtypes[:1]:
            torch.manual_seed(0)
            learns = entry.supports_autograd and dtype == torch.float32
            for x in itertools.islice(entry.sample_inputs("cpu", dtype, learns), 8):
                watch(harvest, functools.partial(entry, x.input, *x.args, **x.kwargs))
    by_stem = collections.defaultdict(dict)
    for name, calls in harvest.calls.items():
        by_stem[stem(name)][name] = calls
    return by_stem


def kind_of(argument):
    return re.sub(r"^Optional\[(.*)\]$", r"\1", str(argument.real_type))


def guessed(argument, shape, dtype, number):
    kind = kind_of(argument)
    tensor = (torch.rand(shape) * (1 if dtype.is_floating_point else 2)).to(dtype)
    if argument.name in ("index", "indices", "target", "offsets"):
        tensor = torch.rand(shape[:1]).mul(2).long()
    integers = [number] * (argument.N or len(shape))
    return {
        "Tensor": tensor,
        "List[Tensor]": [tensor],
        "List[Optional[Tensor]]": [tensor],
        "number": number + 1,
        "List[number]": [number + 1],
        "int": 0 if "dim" in argument.name else number,
        "List[int]": [0] if "dim" in argument.name else integers,
        "float": 0.5,
        "bool": number > 1,
        "ScalarType": torch.float32,
    }.get(kind.replace("SymInt", "int"))


def adapted(value, argument):
    """The same argument, for an overload that takes it as another type."""
    kind = kind_of(argument)
    if value is None:
        return None
    if kind in ("List[Tensor]", "List[number]") and not isinstance(value, (list, tuple)):
        return [value if kind == "List[Tensor]" else as_number(value)]
    if kind in ("number", "float") and isinstance(value, torch.Tensor):
        return as_number(value)
    if kind == "Tensor" and isinstance(value, (int, float)):
        return torch.tensor(value)
    if kind == "Tensor" and isinstance(value, list) and all(type(x) is int for x in value):
        return torch.tensor(value)
    return [value] if kind == "List[int]" and isinstance(value, int) else value


def as_number(value):
    return value.flatten()[0].item() if isinstance(value, torch.Tensor) else value


def without_out(name):
    return re.sub(r"[._]out$", "", name)


def listed_samples(name):
    given = overload_samples.given()
    return given.get(without_out(name)) or given.get(stem(name))


def candidates(name, inputs, source, may_guess):
    if listed := listed_samples(name):
        for each in listed:
            yield {x.name: adapted(value, x) for x, value in zip(inputs, each, strict=False)}
        return
    relatives = harvested(source)[stem(name)]
    donors = [*relatives.get(name, ()), *itertools.chain(*relatives.values())]
    guesses = itertools.product(
        [(4, 4), (4,), (2, 2, 4), (2, 2, 4, 4), (2, 2, 4, 4, 4), ()],
        [torch.float32, torch.int64, torch.complex64, torch.bool],
        [2, 1],
    )
    first = ((4, 4), torch.float32, 2)
    for donor, guess in (({}, x) for x in guesses) if may_guess else ((x, first) for x in donors):
        spare = [value for key, value in donor.items() if key not in (x.name for x in inputs)]
        arguments = {}
        for x in inputs:
            if x.name in donor:
                arguments[x.name] = adapted(donor[x.name], x)
            elif x.name == "device":
                arguments[x.name] = None
            elif not x.has_default_value():
                arguments[x.name] = adapted(spare.pop(0), x) if spare else guessed(x, *guess)
        yield arguments


def inputs_of(op):
    return [x for x in op._schema.arguments if not x.is_out]


def functional_form(op):
    """The overload that gives what this one writes to its outputs, if there is one."""
    options = ("dtype", "layout", "device", "pin_memory")

    def signature(each):
        return [(x.name, str(x.real_type)) for x in inputs_of(each) if x.name not in options]

    packet = op.overloadpacket
    for other in (getattr(packet, each) for each in packet.overloads()):
        is_out = any(x.is_out for x in other._schema.arguments)
        takes_all = {x.name for x in inputs_of(op)} <= {x.name for x in inputs_of(other)}
        if not is_out and takes_all and signature(other) == signature(op):
            return other
    return None


def call(op, arguments, device):
    """Gives the results, and the arguments that the op writes to."""
    given = {
        key: tree_map(functools.partial(copied, device="cpu" if stays else device), value)
        for key, value in arguments.items()
        for stays in [overload_samples.stays_on_host(op.__name__, key)]
    }
    schema = op._schema.arguments
    if any(x.name == "device" for x in schema):
        given["device"] = torch.device(device)
    torch.manual_seed(0)
    results = op(**given)
    return results, [given.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write]


def with_outputs(op, arguments, device):
    """Some kernels of the CPU trust that their outputs have the right size."""
    outputs = [x for x in op._schema.arguments if x.is_out]
    if not outputs:
        return arguments
    if functional := functional_form(op):
        results = call(functional, arguments, device)[0]
        results = [results] if len(outputs) == 1 else results
    else:
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        results = [adapted((tensors or [torch.ones(0)])[0], x) for x in outputs]
    blanks = tree_map_only(torch.Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), results)
    return arguments | {x.name: blank for x, blank in zip(outputs, blanks, strict=True)}


def samples_of(name, source):
    op = overload_of(name)
    torch.manual_seed(0)
    sample = None
    for may_guess in (False, True):
        for inputs in candidates(name, inputs_of(op), source, may_guess) if not sample else ():
            with contextlib.suppress(Exception):
                arguments = with_outputs(op, inputs, source)
                yield (sample := (arguments, call(op, arguments, source)))


def compare(name, op, arguments, expected):
    got = call(op, arguments, "tpu")
    if not re.search(overload_samples.GIVES_HOST_TENSORS, name):
        tensors = [x for x in tree_leaves(got) if isinstance(x, torch.Tensor)]
        assert all(x.device.type == "tpu" for x in tensors), "a result left the device"
    if re.search(overload_samples.FIRST_RESULT_ONLY, name):
        got, expected = got[0][0], expected[0][0]
    got, expected = tree_map_only(torch.UntypedStorage, len, (got, expected))
    if torch.Tag.nondeterministic_seeded in op.tags or re.search(
        overload_samples.UNSPECIFIED, name
    ):
        got, expected = tree_map_only(
            torch.Tensor, lambda x: (str(x.dtype), *x.cpu().shape), (got, expected)
        )
    in_float64 = functools.partial(call, op, tree_map(judge.widened, arguments), "cpu")
    return judge.assert_same(None, got, expected, in_float64)


def check_without_the_cpu(name, op):
    arguments, got = next(samples_of(name, "tpu"), (None, None))
    assert arguments is not None, "it has no sample that the device takes"
    inputs = {x.name: arguments[x.name] for x in inputs_of(op) if x.name in arguments}
    if reference := overload_samples.REFERENCES.get(without_out(name)):
        expected = reference(*inputs.values())
    else:
        expected = call(functional_form(op), inputs, "tpu")[0]
    return judge.assert_same(None, got[0], expected, lambda: expected)


def check(name, form, dtype, limit):
    op, outcomes = overload_of(name), []
    if not re.search(overload_samples.TAKES_NOTES, name):
        samples = itertools.islice(samples_of(name, "cpu"), min(limit, SAMPLES))
        outcomes = [compare(name, op, *sample) for sample in samples]
    if not outcomes and has_kernel(name, "PrivateUse1"):
        return check_without_the_cpu(name, op)
    return any(outcomes) if outcomes else None
