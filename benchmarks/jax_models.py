"""Three steps as a JAX user would write them. Each function gives one lowered for a TPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def lower(step: Any, *arguments: Any, donate: tuple[int, ...] = ()) -> str:
    traced = jax.jit(step, donate_argnums=donate).trace(*arguments)
    return str(traced.lower(lowering_platforms=("tpu",)).as_text())


def llama_decode(config: Any, batch: int, length: int) -> str:
    width, inner, depth = config.hidden_size, config.intermediate_size, config.head_dim
    heads, groups = config.num_attention_heads, config.num_key_value_heads

    def norm(x: Array, weight: Array) -> Array:
        wide = x.astype(jnp.float32)
        scale = lax.rsqrt((wide**2).mean(-1, keepdims=True) + config.rms_norm_eps)
        return weight * (wide * scale).astype(x.dtype)

    def step(weights: Any, cache: Any, tokens: Array, position: Array) -> Any:
        angles = position * 1e5 ** (-jnp.arange(0, depth, 2) / depth)
        cos, sin = jnp.cos(angles).astype(jnp.bfloat16), jnp.sin(angles).astype(jnp.bfloat16)

        def rotate(x: Array) -> Array:
            a, b = jnp.split(x, 2, -1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        x, updated = weights["embedding"][tokens], []
        for w, (keys, values) in zip(weights["layers"], cache, strict=True):
            h = norm(x, w["norm1"])
            q = rotate((h @ w["q"]).reshape(batch, groups, -1, depth))
            k, v = ((h @ w[name]).reshape(batch, groups, 1, depth) for name in "kv")
            keys = lax.dynamic_update_slice_in_dim(keys, rotate(k), position, 2)
            values = lax.dynamic_update_slice_in_dim(values, v, position, 2)
            scores = jnp.einsum("bgqd,bgkd->bgqk", q, keys, preferred_element_type=jnp.float32)
            odds = jax.nn.softmax(
                jnp.where(jnp.arange(length) <= position, scores / depth**0.5, -1e30)
            )
            mixed = jnp.einsum("bgqk,bgkd->bgqd", odds.astype(x.dtype), values)
            x += mixed.reshape(batch, -1) @ w["o"]
            h = norm(x, w["norm2"])
            x += (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]
            updated.append((keys, values))
        return (norm(x, weights["norm"]) @ weights["embedding"].T).argmax(-1), updated

    def array(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    layer = {
        "norm1": array(width),
        "norm2": array(width),
        "q": array(width, heads * depth),
        "k": array(width, groups * depth),
        "v": array(width, groups * depth),
        "o": array(heads * depth, width),
        "gate": array(width, inner),
        "up": array(width, inner),
        "down": array(inner, width),
    }
    count = config.num_hidden_layers
    weights = {
        "embedding": array(config.vocab_size, width),
        "norm": array(width),
        "layers": [layer] * count,
    }
    cache = [(array(batch, groups, length, depth),) * 2] * count
    return lower(step, weights, cache, jnp.zeros(batch, int), jnp.zeros((), int), donate=(1,))


def gpt_train(config: Any, batch: int, length: int) -> str:
    width, heads = config.n_embd, config.n_head

    def norm(x: Array, w: Any) -> Array:
        return jax.nn.standardize(x, epsilon=1e-5) * w[0] + w[1]  # type: ignore[no-any-return]

    def dense(x: Array, w: Any) -> Array:
        return x @ w[0] + w[1]  # type: ignore[no-any-return]

    def loss_of(weights: Any, tokens: Array) -> Array:
        x = weights["embedding"][tokens] + weights["positions"]
        for w in weights["layers"]:
            qkv = dense(norm(x, w["norm1"]), w["qkv"]).reshape(batch, length, 3 * heads, -1)
            q, k, v = jnp.split(qkv, 3, 2)
            x += dense(
                jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), w["o"]
            )
            x += dense(jax.nn.gelu(dense(norm(x, w["norm2"]), w["up"])), w["down"])
        odds = jax.nn.log_softmax(norm(x, weights["norm"]) @ weights["embedding"].T)
        return -jnp.take_along_axis(odds[:, :-1], tokens[:, 1:, None], -1).mean()

    def step(weights: Any, means: Any, squares: Any, count: Array, tokens: Array) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(weights, tokens)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, grads)

        def adamw(w: Array, m: Array, s: Array) -> Array:
            direction = m / (1 - 0.9**count) / (jnp.sqrt(s / (1 - 0.999**count)) + 1e-8)
            return w - 1e-3 * (direction + 0.01 * w)

        return jax.tree.map(adamw, weights, means, squares), means, squares, loss

    def array(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    sizes = {"qkv": (1, 3), "o": (1, 1), "up": (1, 4), "down": (4, 1)}
    layer = {
        name: (array(i * width, o * width), array(o * width)) for name, (i, o) in sizes.items()
    }
    scale = (array(width), array(width))
    weights = {
        "embedding": array(config.vocab_size, width),
        "positions": array(length, width),
        "norm": scale,
        "layers": [layer | {"norm1": scale, "norm2": scale}] * config.n_layer,
    }
    tokens = jnp.zeros((batch, length), int)
    with jax.default_matmul_precision("highest"):
        return lower(step, weights, weights, weights, array(), tokens, donate=(0, 1, 2))


def resnet50(batch: int) -> str:
    def convolve(x: Array, w: Any, stride: int = 1) -> Array:
        kernel, mean, variance, scale, shift = w
        padding, order = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=order)
        return (y - mean) * (lax.rsqrt(variance + 1e-5) * scale) + shift  # type: ignore[no-any-return]

    def step(weights: Any, images: Array) -> Array:
        x = jax.nn.relu(convolve(images, weights["stem"], 2))
        padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
        for number, (first, second, third, *shortcut) in enumerate(weights["blocks"]):
            stride = 2 if shortcut and number else 1
            h = jax.nn.relu(convolve(jax.nn.relu(convolve(x, first)), second, stride))
            x = jax.nn.relu(
                convolve(h, third) + (convolve(x, shortcut[0], stride) if shortcut else x)
            )
        return x.mean((1, 2)) @ weights["head"] + weights["bias"]  # type: ignore[no-any-return]

    array = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)

    def layer(size: int, inputs: int, outputs: int) -> Any:
        return array((size, size, inputs, outputs)), *[array((outputs,))] * 4

    blocks, inputs = [], 64
    for width, count in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for _ in range(count):
            block = [layer(1, inputs, width), layer(3, width, width), layer(1, width, 4 * width)]
            blocks.append(block + [layer(1, inputs, 4 * width)] * (inputs != 4 * width))
            inputs = 4 * width
    weights = {
        "stem": layer(7, 3, 64),
        "blocks": blocks,
        "head": array((2048, 1000)),
        "bias": array((1000,)),
    }
    return lower(step, weights, array((batch, 224, 224, 3)))
