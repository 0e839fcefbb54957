"""docs/execution.md lists what still compiles anew. Each entry has a program here that does."""

import pathlib
import re

import pytest
import torch
import torch.nn.functional as F
from support import counting

pytestmark = pytest.mark.usefixtures("unverified")


def ones(*sizes):
    return torch.ones(sizes).to("tpu")


def made_together(sizes):
    made = [ones(size) + 1 for size in sizes]
    torch.tpu.synchronize()
    return lambda size: made[sizes.index(size)].exp()


def kernel(_):
    jax = pytest.importorskip("jax")

    def halve(x: jax.Array) -> jax.Array:
        return x / 2

    op = torch.tpu.pallas.jax_op("what_compiles::halve", halve)
    return lambda size: op(ones(size))


# By the words in bold: what makes a program from all its sizes, the sizes that make it settle, and
# those that then compile all the same.
ENTRIES = {
    "A size beyond": (lambda _: lambda n: ones(n) + 1, [3, 4], [129, 257]),
    "A size that changes the ops": (
        lambda _: lambda n: F.pad(ones(n, 3), (0, 0, 0, -n % 8))[::2] + 1,
        [3, 5],
        [8],
    ),
    "A number that chooses an algorithm": (
        lambda _: lambda n: F.avg_pool1d(ones(1, 20), n),
        [2, 3],
        [4, 5],
    ),
    "The size of a matrix whose singular values or eigenvalues are sought": (
        lambda _: lambda n: torch.linalg.svdvals(ones(n, n)),
        [8, 9, 10],
        [11, 12],
    ),
    "The length of a Fourier transform": (
        lambda _: lambda n: torch.fft.rfft(ones(n)),
        [8, 9, 10],
        [11, 12],
    ),
    "The channels of a grouped convolution": (
        lambda _: lambda n: F.conv1d(ones(1, 2 * n, 5), ones(2, n, 2), groups=2),
        [2, 3, 4],
        [5, 6],
    ),
    "The heads of grouped attention": (
        lambda _: (
            lambda n: F.scaled_dot_product_attention(
                ones(1, 2 * n, 3, 4), ones(1, n, 3, 4), ones(1, n, 3, 4), enable_gqa=True
            )
        ),
        [2, 3, 4],
        [5, 6],
    ),
    "The widths and groups of a ragged product": (
        lambda _: lambda n: torch.tpu.ops.ragged_dot(ones(4, n), ones(2, n, 3), ones(2).int()),
        [2, 3, 4],
        [5, 6],
    ),
    "A kernel's own sizes": (kernel, [2, 3, 4], [5, 6]),
    "The turns of a Python loop": (
        lambda _: lambda n: sum((ones(3) for _ in range(n)), ones(3)),
        [2, 3, 4],
        [5, 6],
    ),
    "A change of padding": (made_together, [2, 3, 4], [5, 6]),
}


def test_the_list_is_that_of_the_manual():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "execution.md").read_text()
    section = page.split("### What still compiles anew")[1].split("\n## ")[0]
    assert set(re.findall(r"^- \*\*(.+?)\.?\*\*", section, re.MULTILINE)) == set(ENTRIES)


@pytest.mark.parametrize("name", ENTRIES)
def test_it_compiles(name):
    make, settling, later = ENTRIES[name]
    program = make(settling + later)
    for size in settling + later:
        with counting() as grown:
            program(size).cpu()
        assert grown["programs"] > 0 or size in settling


def test_the_manual_has_every_refusal_of_the_padding_rules():
    rules = (pathlib.Path(__file__).parents[2] / "csrc" / "shapes" / "pad.cc").read_text()
    refusing = {
        name
        for name, body in re.findall(r"Value (\w+)\(\) const \{(.*?)\n  \}", rules, re.DOTALL)
        if "require_fixed" in body or "CannotPad" in body
    }
    # `run` refuses ops that only passes make, and a reshape only refuses sizes of 1.
    assert refusing == {
        "run",
        "padded_reshape",
        "padded_fft",
        "padded_linalg",
        "padded_convolution",
        "padded_attention",
        "padded_ragged_matmul",
        "padded_packed_matmul",
        "padded_paged_attention",
    }
