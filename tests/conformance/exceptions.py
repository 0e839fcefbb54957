"""The one list of where a result is not held to the CPU's at PyTorch's tolerance, and why."""

import fnmatch

import torch
from torch.utils._pytree import tree_map_only

AS_ACCURATE = (
    "Sums are taken in another order than on the CPU, and narrow floats are rounded at other "
    "steps. So a result outside PyTorch's tolerance is compared with the CPU's result in float64, "
    "from which it may differ by that tolerance plus four times the CPU's own error. For an "
    "elementwise op this holds for each element; for others the scale is the largest element."
)

# Each of these reduces a result to what is specified about it. `given` is the op's first argument.


def shapes(result, given, sample):
    return tree_map_only(torch.Tensor, lambda x: (str(x.dtype), *x.shape), result)


def shapes_if_dropping(result, given, sample):
    return shapes(result, given, sample) if sample.kwargs.get("dropout_p") else result


def shapes_if_training(result, given, sample):
    is_random = sample.kwargs.get("training", True) and sample.kwargs.get("p") != 0
    return shapes(result, given, sample) if is_random else result


def shapes_if_approximate(result, given, sample):
    return result if sample.kwargs.get("M") is None else shapes(result, given, sample)


def indexed_values(result, given, sample):
    """The values, and the elements that the indices point to."""
    values, indices = result
    dim = sample.kwargs.get("dim", sample.args[1] if len(sample.args) > 1 else -1)
    if not sample.kwargs.get("sorted", all(sample.args[3:])):
        values, indices = values.sort(dim).values, indices.gather(dim, values.argsort(dim))
    if given.dim() == 0 or (indices.dim() > 0 and indices.numel() == 0):
        return values, indices
    return values, given.gather(
        dim, indices if indices.dim() == given.dim() else indices.unsqueeze(dim)
    )


def values_and_indexed_ties(result, given, sample):
    values, indices = result
    if given.dim() == 0 or sample.kwargs.get("stable"):
        return result
    dim = sample.args[0] if sample.args else sample.kwargs.get("dim", -1)
    return values, given.gather(
        dim, indices if indices.dim() == given.dim() else indices.unsqueeze(dim)
    )


def indexed_ties(result, given, sample):
    return values_and_indexed_ties((None, result), given, sample)


def in_float32(result, given, sample):
    return result[0], [statistic.to(given.dtype) for statistic in result[1:3]]


def eigenvalues_and_product(result, given, sample):
    values, vectors = result
    return values, vectors * values.unsqueeze(-2) @ vectors.mH, vectors.mH @ vectors


def singular_values_and_product(result, given, sample):
    u, s, v = result
    k = s.size(-1)
    return s, u[..., :k] * s.unsqueeze(-2) @ v[..., :k, :], u.mH @ u, v @ v.mH


def singular_values_and_old_product(result, given, sample):
    return singular_values_and_product((result[0], result[1], result[2].mH), given, sample)


RANDOM = "The result is random. tests/ops/test_random.py checks its distribution."
TIES = "Which of several equal elements is indexed is unspecified."

# A reason, what is compared instead, and the entries.
PARTLY_SPECIFIED = [
    ("The memory is not initialised.", shapes, "*empty* resize_ resize_as_"),
    (
        RANDOM,
        shapes,
        "bernoulli cauchy exponential geometric log_normal multinomial normal* uniform rand_like "
        "randint* randn* nn.functional.fractional_max_pool?d "
        "nn.functional.multi_head_attention_forward",
    ),
    (RANDOM, shapes_if_training, "nn.functional.*dropout* nn.functional.rrelu"),
    (RANDOM, shapes_if_dropping, "nn.functional.scaled_dot_product_attention"),
    (
        "Above the rank asked for, the result depends on a random projection.",
        shapes_if_approximate,
        "svd_lowrank",
    ),
    (TIES, indexed_values, "kthvalue topk"),
    (TIES, values_and_indexed_ties, "mode sort"),
    (TIES, indexed_ties, "argsort"),
    (
        "The saved statistics of narrow floats are float32, as on CUDA.",
        in_float32,
        "native_layer_norm native_batch_norm _native_batch_norm_legit _batch_norm_with_update",
    ),
    ("Eigenvectors have no fixed sign.", eigenvalues_and_product, "linalg.eigh"),
    ("Singular vectors have no fixed sign.", singular_values_and_product, "linalg.svd"),
    (
        "Singular vectors have no fixed sign.",
        singular_values_and_old_product,
        "svd svd_lowrank pca_lowrank",
    ),
]

# A reason, and the entries whose outputs have other strides than the CPU's.
OTHER_STRIDES = [
    (
        "The CPU's follow the order in which its FFT library took the axes. Ours are contiguous.",
        "fft.*fft*",
    ),
    ("A result that was computed on the host comes back contiguous.", "linalg.lstsq*"),
]

# A reason, and the checks that are not run, as NAME-FORM-DTYPE. Each counts as a miss.
SKIPPED = [
    (
        "Converting NaN or infinity to an integer is undefined. XLA saturates, as CUDA does.",
        "byte-extreme-* char-extreme-* short-extreme-* int-extreme-* long-extreme-*",
    ),
    (
        "For an argument that is NaN, the CPU returns a variable that it never set. We give NaN.",
        "special.*_polynomial_*-extreme-*",
    ),
    (
        "A bad dim is an IndexError, as on every device but the CPU.",
        "narrow_copy-errors-*",
    ),
    (
        "Along an axis of one element the result is zero in theory, so both sides give the "
        "rounding of terms that cancel. In one element ours is five times the CPU's.",
        "nn.functional.normalize-double_backward-*",
    ),
]

# A reason, and the entries that run an op on the host.
ON_HOST = [
    (
        "These factorisations choose each step from the data, and no model has them in its loop.",
        "linalg.eig linalg.eigvals linalg.ldl_* linalg.lstsq*",
    ),
]


def is_slow_to_verify(name, sample):
    """libtpu takes minutes over these samples, and then accepts them. Others take their place."""
    if name == "grid_sampler_3d":
        return sample.input.numel() > 100_000
    return name == "nn.functional.conv3d" and sample.kwargs.get("dilation") == 3


def matches(text, patterns):
    return any(fnmatch.fnmatchcase(text, pattern) for pattern in patterns.split())


def specified(name, form, results, sample):
    """What is compared, of the results that a form gives for a sample."""
    for _, reduce, names in PARTLY_SPECIFIED:
        if not matches(name, names):
            continue
        if reduce.__name__.startswith("shapes"):
            if (reduced := reduce(results, None, sample)) is not results:
                return reduced
        elif form in ("forward", "noncontiguous", "into_out") or (
            form == "vmap" and reduce.__name__.endswith("product")
        ):
            return reduce(*tree_map_only(torch.Tensor, torch.Tensor.cpu, results), sample)
    return results


def has_other_strides(name):
    return any(matches(name, names) for _, names in OTHER_STRIDES)


def runs_on_host(check):
    # The coverage page lists the overloads that have no kernel here.
    if check.suite == "overload":
        return not torch._C._dispatch_has_kernel_for_dispatch_key(
            f"aten::{check.name}", "PrivateUse1"
        )
    return any(matches(check.name, names) for _, names in ON_HOST)


def reason_to_skip(check):
    return next((reason for reason, checks in SKIPPED if matches(str(check), checks)), None)
