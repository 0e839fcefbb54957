"""Counts the products in a JAX function. XLA's own count leaves out kernels and turns of loops."""

import math
from typing import Any

from jax.extend import core


def _of_equation(equation: Any) -> float:
    name, options = equation.primitive.name, equation.params
    values = (*equation.invars, *equation.outvars)
    shapes: list[tuple[int, ...]] = [getattr(x.aval, "shape", ()) for x in values]
    if name == "dot_general":
        (contracted, _), _ = options["dimension_numbers"]
        return 2.0 * math.prod([*shapes[-1], *(shapes[0][axis] for axis in contracted)])
    if name == "ragged_dot_general":
        return 2.0 * math.prod([*shapes[0], shapes[-1][-1]])
    if name == "conv_general_dilated":
        outputs = shapes[1][options["dimension_numbers"].rhs_spec[0]]
        return float(2 * math.prod([*shapes[-1], *shapes[1]]) / outputs)
    inner = [count(each) for each in core.jaxprs_in_params(options)]
    if name == "pallas_call":
        if options.get("cost_estimate") is not None:
            return float(options["cost_estimate"].flops)
        grid = [size for size in options["grid_mapping"].grid if isinstance(size, int)]
        return math.prod(grid) * count(options["jaxpr"])
    return float(max(inner) if name == "cond" else options.get("length", 1) * sum(inner))


def count(jaxpr: Any) -> float:
    return sum(map(_of_equation, jaxpr.eqns), 0.0)
