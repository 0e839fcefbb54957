"""Has jaxlib read the text that a TPU would get, which needs no libtpu."""

import base64
import contextlib
import json

from torch_tpu import _C


def mosaic_kernels(module):
    from jax.extend.mlir import ir

    bodies = []

    def note(op):
        if (
            op.name == "stablehlo.custom_call"
            and op.attributes["call_target_name"].value == "tpu_custom_call"
        ):
            config = json.loads(op.attributes["backend_config"].value)
            bodies.append(base64.b64decode(config["custom_call_config"]["body"]))
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    return bodies


@contextlib.contextmanager
def mosaic_module(body):
    from jax.experimental.mosaic.dialects import tpu
    from jax.extend.mlir import ir, passmanager
    from jax.interpreters import mlir

    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(body)
        passmanager.PassManager.parse("builtin.module(mosaic-serde{serialize=false})").run(
            module.operation
        )
        yield module


def verify_kernel(body):
    with mosaic_module(body) as module:
        module.operation.verify()


def verify(texts):
    """Raises unless each is valid StableHLO, converts to HLO, and has valid Mosaic kernels."""
    from jax.extend.mlir import ir
    from jax.interpreters import mlir
    from jaxlib import _jax

    for text in texts:
        _jax.mlir.mlir_module_to_xla_computation(text, use_tuple_args=False, return_tuple=False)
        if "tpu_custom_call" in text:
            with mlir.make_ir_context():
                bodies = mosaic_kernels(ir.Module.parse(text))
            for body in bodies:
                verify_kernel(body)


@contextlib.contextmanager
def checking():
    """Gives a list that, after the block, has the verified texts of its new programs."""
    texts = []
    _C.take_tpu_texts()
    _C.keep_tpu_texts(True)
    try:
        yield texts
    finally:
        _C.keep_tpu_texts(False)
    texts += _C.take_tpu_texts()
    if texts:
        verify(texts)
