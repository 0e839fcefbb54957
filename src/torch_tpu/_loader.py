"""Where programs for Google's backend, such as Ray Train, ask for the device to be registered."""

from torch_tpu._registration import require_device


def load() -> None:
    """Importing this package has registered the device, or this says why not."""
    require_device()
