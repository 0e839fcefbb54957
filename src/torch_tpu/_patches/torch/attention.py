"""The form of varlen_attn that writes to a given tensor."""

from typing import Any

import torch


def add_varlen_out(module: Any) -> None:
    def attend_into(out: torch.Tensor, *arguments: Any, **named: Any) -> Any:
        output, log_sum_exp, _ = module._varlen_attn(*arguments, **named)
        out.copy_(output)
        return log_sum_exp

    module._varlen_attn_out.register_kernel("tpu")(attend_into)
