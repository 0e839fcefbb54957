"""Where release 0.1.0 defined these, and so where its pickles look for them."""

from torch_tpu._api.execution import (
    EagerMode,
    eager_mode,
    get_eager_mode,
    metrics,
    platform,
    set_eager_mode,
)

__all__ = ["EagerMode", "eager_mode", "get_eager_mode", "metrics", "platform", "set_eager_mode"]
