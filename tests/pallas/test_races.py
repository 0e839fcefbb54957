"""Our kernels in the interpreter that models a TPU's cores, memory and copies."""

import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("unverified")


def interpret(function, *arguments):
    """Gives the results, and whether two cores raced. A read out of bounds raises."""
    import jax
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call
    from jax.experimental.pallas import tpu as pltpu

    with pltpu.force_tpu_interpret_mode(
        pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
    ):
        try:
            results = jax.block_until_ready(jax.jit(function)(*arguments))
        except Exception:
            pltpu.reset_tpu_interpret_mode_state()
            raise
    return results, interpret_pallas_call.races.races_found


def assert_clean(function, given):
    results, has_race = interpret(function, given)
    # Memory that was never written reads as NaN.
    assert not has_race and all(np.isfinite(x).all() for x in results)
    return results


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_flash_attention_and_its_gradients():
    from torch_tpu._pallas import flash

    def attend(given):
        return flash.attention(given, behind=100, ahead=0, exact=0)

    query, key = normal(1, 2, 300, 32), normal(1, 1, 300, 32)
    given = {
        "query": query,
        "key": key,
        "value": key,
        "scale": np.float32(0.2),
        "key_count": np.int32(290),
    }
    output, log_sum_exp = assert_clean(attend, given)
    assert_clean(
        attend, given | {"output": output, "log_sum_exp": log_sum_exp, "output_grad": query}
    )


def test_paged_attention_even_with_wrong_pages():
    from torch_tpu._pallas import paged

    given = {
        "query": normal(40, 2, 32),
        "pages": normal(4, 2, 128, 32),
        "table": np.int32([[0, 3, 1], [9, -1, 2]]),
        "ends": np.int32([35, 36]),
        "lengths": np.int32([300, 999]),
        "scale": np.float32(0.2),
    }
    assert_clean(lambda given: paged.attention(given, window=1000, exact=0), given)


def copy(place_to_read, place_to_write):
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def kernel(source, target):
        target[...] = source[...]

    return pl.pallas_call(
        kernel,
        out_shape=normal(16, 128),
        grid=(2,),
        in_specs=[pl.BlockSpec((8, 128), lambda i: (place_to_read(i), 0))],
        out_specs=pl.BlockSpec((8, 128), lambda i: (place_to_write(i), 0)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
    )


def test_planted_faults_are_caught():
    x = normal(16, 128)
    assert interpret(lambda x: copy(lambda i: i, lambda i: 0)(x), x)[1]
    with pytest.raises(Exception, match="Out-of-bounds"):
        interpret(lambda x: copy(lambda i: i + 2, lambda i: i)(x), x)
