"""Help for other libraries: one module for each, applied when that library is imported."""

from torch_tpu._patches.libraries import (
    accelerate,
    lightning,
    safetensors,
    transformers,
    transformers_generation,
    transformers_trainer,
)

ADAPTERS = {
    **accelerate.ADAPTERS,
    **lightning.ADAPTERS,
    **safetensors.ADAPTERS,
    **transformers.ADAPTERS,
    **transformers_generation.ADAPTERS,
    **transformers_trainer.ADAPTERS,
}
