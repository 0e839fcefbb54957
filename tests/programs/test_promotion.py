"""A program that was split into blocks is compiled whole once that pays."""

import torch
from support import counting, forget_programs


def test_blocks_that_run_often_earn_a_whole_program(unverified):
    def launches():
        with counting() as grown:
            y = x
            for _ in range(120):
                y = torch.maximum(y + 1, x)
            assert y[0].item() == 120
        return grown["launches"]

    x = torch.zeros(1 << 16).to("tpu")
    counts = [launches() for _ in range(1300)]
    taken = counts.index(1)
    assert taken >= 128 and min(counts[:taken]) > 1 == max(counts[taken:])
    forget_programs()
    assert [launches() for _ in counts] == counts
