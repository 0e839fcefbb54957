from torch_tpu._api.submodules.pallas import jax_op

__all__ = ["jax_op"]
