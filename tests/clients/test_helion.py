"""Helion reaches the device through the private paths of Google's backend."""

import helion
import helion.language as hl
import torch
from support import counting
from torch.testing import assert_close


def test_a_kernel_runs_with_default_settings(fresh_dynamo):
    # The config spares the test a search among others.
    @helion.kernel(config=helion.Config(block_sizes=[8, 128]))
    def scale_and_add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(x)
        for tile in hl.tile(x.size()):
            result[tile] = x[tile] * 2 + y[tile]
            y[tile] = x[tile]
        return result

    for _ in range(2):
        x, y = torch.randn(2, 16, 256)
        ours = x.to("tpu"), y.to("tpu")
        with counting() as grown:
            assert_close(scale_and_add(*ours).sin().cpu(), (x * 2 + y).sin())
        assert grown["executions"] == 1 and grown["bytes_to_host"] == x.nbytes
        assert_close(ours[1].cpu(), x)
