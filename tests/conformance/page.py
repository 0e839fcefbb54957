"""Writes docs/coverage.md from the outcomes of a whole run."""

import collections
import textwrap

import torch

from . import exceptions, operators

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
    return table(header, rows)


def label_of(check):
    return check.dtype if check.form == "forward" else check.form


def by_entry(log, wanted):
    labels = collections.defaultdict(list)
    for check, outcome in sorted(log.items()):
        if wanted(outcome):
            labels[check.name].append(label_of(check))
    return labels


def entry_table(labels, column):
    """Entries that share their labels share a row."""
    rows = collections.defaultdict(list)
    for name, found in labels.items():
        rows[", ".join(found)].append(name)
    return (
        table(["Entries", column], [[names(entries), found] for found, entries in rows.items()])
        if rows
        else "None."
    )


def render(run, verify):
    on_host = by_entry(run, lambda outcome: outcome.on_host)
    working = by_entry(run, lambda outcome: outcome.status == "pass")
    native = [name for name in working if name in operators.ENTRIES and name not in on_host]
    missed = by_entry(run, lambda outcome: outcome.status not in ("pass", "empty"))
    refused = by_entry(verify, lambda outcome: outcome.status == "refused")
    return f"""\
# Coverage

`make conformance` writes this page. It compares device `"tpu"`, on the CPU platform, with the CPU of
torch {torch.__version__.partition("+")[0]}, on the databases of tests inside torch. A check is one entry in one dtype or
form. The dtypes and the gradients take every strided sample, and the other forms a seeded six, in
float32 where the entry has it. Values, dtypes, sizes and strides are compared.

{summary(run, verify)}

- **Match on the device** leaves out the checks that ran an op on the host.
- **By accuracy** counts the matches that needed this rule. {textwrap.fill(exceptions.AS_ACCURATE, 98, subsequent_indent="  ")}
- **Wrong** is a miss that did not raise. A skipped check is a miss too.
- **Verified** counts the checks of which three samples also matched with `TORCH_TPU_CPU_KERNELS=0` and
  were compiled for `v6e-1`. None was run on a TPU.

`tests/conformance/exceptions.py` gives the reason for each skip, and for each result that is compared
only in part.

## Misses

{entry_table(missed, "In")}

## Refused by the TPU compiler

{entry_table(refused, "In")}

## On the host

{entry_table(on_host, "In")}

## In C++

These are our lowerings, or PyTorch's own C++ composites of them. No op uses a Python decomposition.

{textwrap.fill(names(native), 100)}
"""
