"""The experts of Transformers' mixture-of-experts models, on a Mosaic kernel."""

from . import layers

__all__ = ["layers"]
