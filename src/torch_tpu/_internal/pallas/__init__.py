import types

from torch_tpu._internal.pallas.pallas import custom_jax_kernel, get_pallas_mesh, jax_op

__all__ = ["custom_jax_kernel", "get_pallas_mesh", "jax_op"]

# Helion imports this, and uses it only for a JaxCallable that has `output_shapes`.
tpu_torch_pallas = types.SimpleNamespace()
