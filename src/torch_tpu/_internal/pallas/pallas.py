"""JAX functions called on tensors, with no op around them. JAX is imported when one is used."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu._api.submodules.pallas import get_pallas_mesh, jax_op

__all__ = [
    "JaxCallable",
    "custom_jax_kernel",
    "get_default_pallas_mesh",
    "get_pallas_mesh",
    "jax_op",
    "jax_placeholder",
]


def get_default_pallas_mesh(process_group: Any = None) -> Any:
    return get_pallas_mesh("rank", process_group=process_group)


def jax_placeholder(tensor: Any, mesh: Any = None, partition_spec: Any = None) -> Any:
    """The sizes and the dtype of a tensor, or of the array that it is a shard of."""
    from torch_tpu._pallas import calls, meshes

    def describe(x: torch.Tensor) -> Any:
        return calls.abstract(meshes.whole_sizes(x.shape, mesh, partition_spec), x.dtype)

    return tree_map_only(torch.Tensor, describe, tensor)


class JaxCallable:
    """Every argument that is no tensor is static, whether or not it is listed as such.

    `input_output_aliases` gives, for a tensor among the arguments, the result that it becomes.
    """

    def __init__(
        self,
        name: str,
        jit_fn: Callable[..., Any],
        trace_key: str = "",
        mesh: Any = None,
        input_partition_specs: Any = None,
        output_partition_specs: Any = None,
        static_argnums: Sequence[int] = (),
        donate_argnums: Sequence[int] | None = None,
        input_output_aliases: Mapping[int, int] | None = None,
        static_argnames: Sequence[str] = (),
    ) -> None:
        from torch_tpu._pallas.kernel import Kernel

        self.name, self.jit_fn, self.trace_key, self.mesh = name, jit_fn, trace_key, mesh
        self.static_argnums, self.donate_argnums = static_argnums, list(donate_argnums or [])
        self.input_output_aliases = dict(input_output_aliases or {})
        # Helion would look here for a shortcut around this class.
        self.output_shapes: dict[str, Any] = {}
        self._kernel = Kernel(
            name, jit_fn, self.donate_argnums, mesh, input_partition_specs, output_partition_specs
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self._kernel.run(args, kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        for argument, result in self.input_output_aliases.items():
            tensors[argument].copy_(results[result])
        return self._kernel.as_returned(args, kwargs, results)


def custom_jax_kernel(
    jax_fn: Callable[..., Any] | None = None,
    name: str | None = None,
    static_argnums: Sequence[int] = (),
    donate_argnums: Sequence[int] | None = None,
    input_output_aliases: Mapping[int, int] | None = None,
    mesh: Any = None,
    input_partition_specs: Any = None,
    output_partition_specs: Any = None,
    *,
    static_argnames: Sequence[str] = (),
    warn_deprecated: bool = True,
) -> Any:
    """Makes a JaxCallable. Without `jax_fn`, it is a decorator."""

    def make(function: Callable[..., Any]) -> JaxCallable:
        return JaxCallable(
            name or str(getattr(function, "__name__", "kernel")),
            function,
            mesh=mesh,
            input_partition_specs=input_partition_specs,
            output_partition_specs=output_partition_specs,
            static_argnums=static_argnums,
            donate_argnums=donate_argnums,
            input_output_aliases=input_output_aliases,
        )

    return make if jax_fn is None else make(jax_fn)
