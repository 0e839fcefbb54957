from torch_tpu._public.pallas import jax_op

__all__ = ["jax_op"]
