"""Writes docs/coverage.md from the outcomes of a whole run."""

import collections
import pathlib
import re
import textwrap

import torch

from . import exceptions, operators

TEMPLATE = pathlib.Path(__file__).with_name("page.md.in")
COMPOSITE_KEYS = [
    f"Composite{kind}"
    for kind in ("ImplicitAutograd", "ExplicitAutograd", "ExplicitAutogradNonFunctional")
]
OUT_OF_SCOPE = (
    "sparse|_csr|_coo|spdiags|sspaddmm|nested|jagged|(?<!fake_)quantize|mkldnn|cudnn|miopen|fbgemm|"
    "^_?slow_conv|_for_cpu|^_dyn_quant|^_test_|^_foobar"
)
FORMS = {
    "backward": "Gradients",
    "double_backward": "Second derivatives",
    "jvp": "Forward-mode derivatives",
    "vmap": "`torch.func.vmap`",
    "in_place": "In place",
    "into_out": "`out=`",
    "noncontiguous": "Non-contiguous inputs",
    "extreme": "NaN and infinity",
    "errors": "Types of exceptions",
}
VERIFIED = """\
**Verified** counts the checks of which three samples also matched with `TORCH_TPU_CPU_KERNELS=0`
and optimised code, and were compiled for `v6e-1`. None was run on a TPU. The compiler refused
these. They run on the CPU platform; a TPU only emulates float64 and complex numbers, and not for
every op.

{}"""
NOT_VERIFIED = """\
This run had no libtpu, so it compiled nothing for a TPU. A TPU only emulates float64 and complex
numbers, and not for every op: its compiler refuses the FFTs in float64.
[Accelerators](accelerators.md) says what has been compiled for one."""


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def names(items):
    return ", ".join(f"`{item}`" for item in items)


def summary_row(label, outcomes, verified):
    def share(count):
        return f"{count} ({100 * count / len(outcomes):.1f}%)"

    passed = [outcome for outcome in outcomes if outcome.status == "pass"]
    return [
        label,
        len(outcomes),
        share(len(passed)),
        share(sum(not outcome.on_host for outcome in passed)),
        sum(outcome.by_accuracy for outcome in passed),
        sum(outcome.status in ("wrong", "crashed") for outcome in outcomes),
        sum(outcome.status == "pass" for outcome in verified) if verified else "",
    ]


def summary(run, verify):
    def is_op(check):
        return check.suite == "op" and not check.name.startswith("_foreach_")

    groups = {
        **{
            f"`{dtype}`": lambda c, dtype=dtype: (
                is_op(c) and (c.form, c.dtype) == ("forward", dtype)
            )
            for dtype in operators.DTYPES
        },
        **{
            label: lambda c, form=form: is_op(c) and c.form == form for form, label in FORMS.items()
        },
        "`_foreach_` ops": lambda c: c.suite == "op" and not is_op(c),
        "Modules": lambda c: c.suite == "module",
        "Optimisers": lambda c: c.suite == "optimizer",
        "Single overloads": lambda c: c.suite == "overload",
    }
    rows = [
        summary_row(
            label,
            *(
                [o for c, o in log.items() if belongs(c) and o.status != "empty"]
                for log in (run, verify)
            ),
        )
        for label, belongs in groups.items()
    ]
    header = ["", "Checks", "Match", "Match on the device", "By accuracy", "Wrong", "Verified"]
    columns = len(header) if verify else -1
    return table(header[:columns], [row[:columns] for row in rows])


def label_of(check):
    return check.dtype if check.form == "forward" else check.form


def by_entry(log, wanted):
    labels = collections.defaultdict(list)
    for check, outcome in sorted(log.items()):
        if wanted(outcome):
            labels[check.name].append(label_of(check))
    return labels


def entry_table(labels):
    """Entries that share their labels share a row."""
    rows = collections.defaultdict(list)
    for name, found in labels.items():
        rows[", ".join(found)].append(name)
    return (
        table(["Entries", "In"], [[names(entries), found] for found, entries in rows.items()])
        if rows
        else "None."
    )


def kind_of(overload):
    def has(*keys):
        return any(torch._C._dispatch_has_kernel_for_dispatch_key(overload, key) for key in keys)

    if has("PrivateUse1"):
        return "lowered"
    if has(*COMPOSITE_KEYS):
        return "decomposed"
    return "on_host" if has("CPU") else None


def ops_by_kind():
    """An op is named once, by the first of these kinds that any of its overloads is of."""
    kinds = collections.defaultdict(set)
    for overload in torch._C._dispatch_get_all_op_names():
        namespace, _, name = overload.partition(".")[0].partition("::")
        if namespace == "aten" and not re.search(OUT_OF_SCOPE, name):
            kinds[re.sub("(?<!_)_$", "", name)].add(kind_of(overload))
    ops = {"on_host": [], "lowered": [], "decomposed": [], None: []}
    for name, found in sorted(kinds.items()):
        ops[next(kind for kind in ops if kind in found)].append(name)
    return {kind: textwrap.fill(names(found), 100) for kind, found in ops.items() if kind}


def render(run, verify):
    refused = by_entry(verify, lambda o: o.status == "refused")
    return TEMPLATE.read_text().format(
        version=torch.__version__.partition("+")[0],
        summary=summary(run, verify),
        accuracy=textwrap.fill(
            exceptions.AS_ACCURATE, 100, initial_indent="  ", subsequent_indent="  "
        ),
        missed=entry_table(by_entry(run, lambda o: o.status not in ("pass", "empty"))),
        verified=VERIFIED.format(entry_table(refused)) if verify else NOT_VERIFIED,
        entries_on_host=names(by_entry(run, lambda o: o.on_host)),
        **ops_by_kind(),
    )
