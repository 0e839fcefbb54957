"""torch.tpu.ops.paged_attention, in each of its forms."""

import itertools
import math
import pathlib
import re
import warnings

import pytest
import torch
from support import counting, padding, run_in_child, run_python
from torch.tpu.ops import paged_attention

from torch_tpu import _C

# The new tokens and all the tokens of each request.
MIXED = [(1, 70), (40, 40), (0, 9), (3, 150), (1, 1), (19, 133)]
OPTIONS = {
    "plain": {},
    "all": {"sliding_window": 37, "soft_cap": 2.5, "sinks": torch.tensor([0.5, -1, 3] * 2)},
}


def problem(requests, *, depth=32, page=16, dtype=torch.float32, stored=None, spare=5):
    """Whatever no request has written is NaN."""
    counts, lengths = (torch.tensor(x, dtype=torch.int32) for x in zip(*requests, strict=True))
    width = math.ceil(max(lengths) / page)
    table = torch.randperm(len(requests) * width).int().view(-1, width)
    pages = torch.full((table.numel(), 2, page, 2 * depth), math.nan)
    for row, (count, length) in zip(table, requests, strict=True):
        old = torch.arange(length - count)
        pages[row[old // page], :, old % page] = torch.randn(len(old), 2, 2 * depth)
    rows = int(counts.sum()) + spare
    query, key, value = (torch.randn(rows, heads, depth).to(dtype) for heads in (6, 2, 2))
    starts = torch.cat([counts[:1] * 0, counts.cumsum(0, dtype=torch.int32)])
    return query, key, value, pages.to(stored or dtype), table, starts, lengths


def reference(query, key, value, pages, table, starts, lengths, **options):
    stored, pages, output = pages.dtype, pages.double(), torch.zeros_like(query).double()
    for row, (start, end), length in zip(table, itertools.pairwise(starts), lengths, strict=True):
        at = torch.arange(length)
        place, new = (row[at // pages.shape[2]], at % pages.shape[2]), at[length - (end - start) :]
        for half, x in enumerate((key, value)):
            pages[place[0][new], half, place[1][new]] = x[start:end].flatten(1).to(stored).double()
        keys, values = (
            pages[place[0], half, place[1]].unflatten(1, (2, -1)).repeat_interleave(3, 1)
            for half in (0, 1)
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:end].double(), keys)
        scores /= math.sqrt(query.shape[2])
        if cap := options.get("soft_cap"):
            scores = cap * (scores / cap).tanh()
        age = new[:, None] - at
        scores[:, (age < 0) | (age >= options.get("sliding_window", math.inf))] = -math.inf
        sinks = options.get("sinks", torch.full((6,), -math.inf))
        weights = torch.cat([scores, sinks[:, None, None].expand(6, len(new), 1)], 2).softmax(2)
        output[start:end] = torch.einsum("hqk,khd->qhd", weights[..., :-1], values)
    return output.to(query.dtype), pages.to(stored).float()


def check(arguments, attend=paged_attention, **options):
    moved = [x.to("tpu") for x in arguments]
    given = {k: v.to("tpu") if torch.is_tensor(v) else v for k, v in options.items()}
    actual = attend(*moved, **given).cpu(), moved[3].cpu().float()
    tolerance = (
        1e-5 if arguments[0].dtype == torch.float32 else 2 * torch.finfo(actual[0].dtype).eps
    )
    torch.testing.assert_close(
        actual, reference(*arguments, **options), atol=tolerance, rtol=tolerance, equal_nan=True
    )


def check_all():
    for options in OPTIONS.values():
        check(problem(MIXED), **options)
    check(problem(MIXED, depth=20, page=5, dtype=torch.bfloat16), **OPTIONS["all"])
    check(problem([(1, 300)], dtype=torch.float16, spare=0))
    check(problem([(200, 333), (2, 2)], stored=torch.float8_e4m3fn), sliding_window=100)
    check(problem(MIXED, stored=torch.float8_e5m2))


def test_a_mixed_batch_matches_the_reference():
    check_all()


@pytest.mark.parametrize(
    "setting", [{"TORCH_TPU_CPU_KERNELS": 0}, {"ATEN_CPU_CAPABILITY": "avx2"}], ids=str
)
def test_the_expansion_and_the_other_kernels_match_too(setting):
    run_in_child(__file__, "check_all", **setting)


def check_interpreted():
    warnings.simplefilter("error")  # Or a kernel that JAX refuses would go unnoticed.
    _C.set_pallas_mode(2)
    check(problem(MIXED), **OPTIONS["all"])


def test_the_pallas_kernel_matches_too():
    run_in_child(__file__, "check_interpreted", TORCH_TPU_CPU_KERNELS=0)


def test_the_pallas_kernel_exports_for_a_tpu_with_heads_of_any_count():
    from torch_tpu._registration import _pallas_exporter

    words = "interpreted=0 window=512 exact=0 query=bf16:64,9,64 pages=f8E4M3FN:99,2,128,192"
    words += " table=i32:8,32 ends=i32:8 lengths=i32:8 scale=f32:"
    script = _pallas_exporter()[1][0]
    text = run_python(pathlib.Path(script), "kernel", "paged", "", *words.split()).stdout
    assert text.count("tpu_custom_call") == 1


def test_changing_batches_share_a_padded_program():
    with padding("poisoned"), counting() as grown:
        for step in range(9):
            check(problem([(1 + step, 60), (2, 64)] + [(1, 17)] * (2 + step % 3)))
    assert grown["programs"] <= 5


def test_it_compiles_whole(fresh_dynamo):
    check(problem(MIXED), torch.compile(paged_attention, fullgraph=True), sliding_window=9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cache_is_updated_in_place(dtype):
    query, key, value, pages, *numbers = (x.to("tpu") for x in problem(MIXED, dtype=dtype))
    pages = pages.new_zeros(8192, *pages.shape[1:])
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    paged_attention(query, key, value, pages, *numbers).cpu()
    assert torch.tpu.max_memory_allocated() - before < pages.nbytes / 8


@pytest.mark.parametrize(
    ("argument", "place", "number", "message"),
    [(4, (3, 2), 999, "pages that exist"), (5, 2, 0, "to ascend"), (6, 1, 39, "lengths that")],
)
def test_a_bad_number_raises_and_leaves_the_cache(argument, place, number, message):
    arguments = problem(MIXED)
    arguments[argument][place] = number
    moved = [x.to("tpu") for x in arguments]
    with pytest.raises(RuntimeError, match=message):
        paged_attention(*moved).cpu()
    torch.testing.assert_close(moved[3].cpu(), arguments[3], equal_nan=True)


def test_bad_shapes_are_named():
    query, key, value, pages, *numbers = (x.to("tpu") for x in problem(MIXED))
    with pytest.raises(ValueError, match=re.escape("a key and a value of [69, 2, 32], or neither")):
        paged_attention(query, key, None, pages, *numbers)
    with pytest.raises(ValueError, match="divide their number"):
        paged_attention(query[:, :5], key, value, pages, *numbers)
    with pytest.raises(ValueError, match="positive sliding_window, but got 0"):
        paged_attention(query, key, value, pages, *numbers, sliding_window=0)
