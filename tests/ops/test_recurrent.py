"""Recurrent layers are loops, and leave to PyTorch's unrolled form what a loop does not cover."""

import functools

import pytest
import torch
from support import assert_settled, compare, counting, padding, programs_built, to_host
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = {
    "lstm": functools.partial(nn.LSTM, 3, 5),
    "projected": functools.partial(nn.LSTM, 3, 5, proj_size=2),
    "gru": functools.partial(nn.GRU, 3, 5),
    "tanh": functools.partial(nn.RNN, 3, 5),
    "relu": functools.partial(nn.RNN, 3, 5, nonlinearity="relu"),
}


class Observer(TorchDispatchMode):
    """Under a dispatch mode, layers are unrolled."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


def states_for(layer, *batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    sizes = [layer.proj_size or layer.hidden_size] + [layer.hidden_size] * (layer.mode == "LSTM")
    return [torch.randn(count, *batch, size, dtype=layer.weight_hh_l0.dtype) for size in sizes]


def results_of(layer, x, *states, batch_sizes=None):
    sequence = x if batch_sizes is None else PackedSequence(x, batch_sizes)
    output, finals = layer(sequence, states[0] if len(states) == 1 else states or None)
    return [output if batch_sizes is None else output.data, *tree_leaves(finals)]


def loss_of(results):
    return sum(result.sin().sum() for result in results)


def with_gradients(device, layer, *inputs, **options):
    results = results_of(layer, *(x.requires_grad_() for x in inputs), **options)
    return results, torch.autograd.grad(loss_of(results), [*inputs, *layer.parameters()])


def batch_sizes_of(*lengths):
    return (torch.tensor(lengths) > torch.arange(max(lengths))[:, None]).sum(1)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_both_directions_with_given_states(name):
    layer = LAYERS[name](bidirectional=True)
    compare(with_gradients, layer, torch.randn(6, 4, 3), *states_for(layer, 4))


def test_stacked_and_batch_first_without_biases():
    layer = LAYERS["projected"](num_layers=2, bias=False, batch_first=True, dtype=torch.float64)
    compare(with_gradients, layer, torch.randn(4, 6, 3).double(), rtol=1e-10, atol=1e-12)


def test_one_step_without_a_batch():
    layer = LAYERS["lstm"]()
    compare(with_gradients, layer, torch.randn(1, 3), *states_for(layer))


@pytest.mark.parametrize("name", ["projected", "relu"])
def test_packed_sequences(name):
    layer = LAYERS[name](bidirectional=name == "relu", num_layers=1 + (name == "relu"))
    program = functools.partial(with_gradients, batch_sizes=batch_sizes_of(6, 4, 4, 1))
    compare(program, layer, torch.randn(15, 3), *states_for(layer, 4))


def test_dropout_draws_what_the_unrolled_form_draws():
    layer = LAYERS["tanh"](num_layers=2, dropout=0.5).to("tpu")
    x = torch.randn(2, 4, 3).to("tpu")
    torch.manual_seed(0)
    looped = to_host(with_gradients("tpu", layer, x))
    torch.manual_seed(0)
    with Observer():
        unrolled = with_gradients("tpu", layer, x)
    torch.testing.assert_close(looped, to_host(unrolled))
    compare(lambda device, layer, x: layer.eval()(x), layer, x)


@pytest.mark.parametrize(
    ("name", "dtype", "autocast"),
    [("projected", torch.bfloat16, False), ("gru", torch.half, True)],
)
def test_narrow_floats_are_within_rounding(name, dtype, autocast):
    layer, x = LAYERS[name]().to(dtype).float(), torch.randn(6, 2, 3).to(dtype).float()
    expected = tree_leaves(with_gradients("cpu", layer, x.clone()))
    stored = torch.float32 if autocast else dtype
    with torch.autocast("tpu", dtype, enabled=autocast):
        results, grads = to_host(
            with_gradients("tpu", layer.to("tpu", stored), x.to("tpu", stored))
        )
    assert {result.dtype for result in results} == {dtype}
    for actual, exact in zip([*results, *grads], expected, strict=True):
        assert (actual - exact).abs().max() <= 2 * torch.finfo(dtype).eps * exact.abs().max()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_saves_nothing_and_settles(mode):
    layer, saved, counts = LAYERS["lstm"](), [], []
    with mode(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        for length in (40, 41, 42, 43):
            compare(lambda device, layer, x: layer(x), layer, torch.randn(length, 2, 3))
            counts.append(programs_built())
    assert not saved
    assert_settled(counts, after_step=2)


def test_results_may_be_checkpointed_and_changed_and_detached_in_place():
    def program(device, layer, x):
        output, final = checkpoint(layer, x, use_reentrant=False)
        output.relu_().sum().backward()
        return output.detach_(), final.detach_(), layer.weight_hh_l0.grad

    compare(program, LAYERS["tanh"](batch_first=True), torch.randn(2, 4, 3))


def test_training_settles_while_the_length_and_the_batch_change():
    layer, counts = LAYERS["lstm"](), []
    with padding("poisoned"):
        for length, batch in [(23, 7), (21, 6), (22, 5), (19, 7), (20, 6), (18, 5), (17, 6)]:
            compare(with_gradients, layer, torch.randn(length, batch, 3), atol=1e-4)
            counts.append(programs_built())
    assert_settled(counts, after_step=2)


def test_training_settles_while_packed_lengths_change():
    def program(device, layer, x):
        packed = pack_padded_sequence(x.requires_grad_(), lengths, True, enforce_sorted=False)
        output, final = layer(packed)
        output, _ = pad_packed_sequence(output, batch_first=True, padding_value=2)
        return output, torch.autograd.grad(loss_of([output, final]), [x, *layer.parameters()])

    layer, counts = LAYERS["gru"](), []
    with padding("poisoned"):
        for longest, batch in [(14, 7), (13, 6), (12, 7), (11, 6), (14, 5), (12, 6)]:
            lengths = [*torch.randint(5, 9, [batch - 1]).tolist(), longest]
            compare(program, layer, torch.randn(batch, longest, 3))
            counts.append(programs_built())
    assert_settled(counts, after_step=2)


def test_steps_and_batches_whose_padding_is_interleaved():
    def program(device, layer, x):
        return with_gradients(device, layer, x.flatten(2, 3).flatten(0, 1))

    with padding("poisoned"):
        for sizes in [(2, 3, 2, 5), (3, 5, 3, 3)]:
            compare(program, LAYERS["tanh"](), torch.randn(*sizes, 3), atol=1e-4)


@pytest.mark.parametrize("features", [(), (2, 3)])
def test_packing_and_padding(features):
    def program(device, x):
        packed = pack_padded_sequence(x, [4, 2, 2])
        padded, lengths = pad_packed_sequence(packed, padding_value=-1, total_length=6)
        assert (packed.batch_sizes.tolist(), lengths.tolist()) == ([3, 3, 1, 1], [4, 2, 2])
        with pytest.raises(RuntimeError, match="must be sorted in decreasing order"):
            pack_padded_sequence(x, [2, 4, 2])
        return packed.data, padded

    compare(program, torch.randint(100, (5, 3, *features)))


def test_a_long_sequence_is_one_program():
    layer, x = LAYERS["tanh"]().to("tpu"), torch.randn(5000, 2, 3).to("tpu")
    with counting() as grown:
        to_host(with_gradients("tpu", layer, x))
    assert grown["programs"] == 1


def test_double_backward():
    def program(device, layer, x):
        # The input depends on a weight, whose gradient must count that path once.
        x = x * layer.weight_ih_l0[0]
        results = results_of(layer, x, batch_sizes=batch_sizes_of(2, 2))
        grads = torch.autograd.grad(loss_of(results), list(layer.parameters()), create_graph=True)
        return grads, torch.autograd.grad(loss_of(grads), list(layer.parameters()))

    compare(program, LAYERS["lstm"](bias=False), torch.randn(4, 3))


def test_forward_mode_and_transforms():
    def program(device, layer, x):
        def output(x):
            return layer(x)[0]

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(output(forward_ad.make_dual(x, x.cos()))).tangent
        return (
            tangent,
            torch.func.grad(lambda x: output(x).sum())(x),
            torch.func.jacrev(output)(x),
            torch.vmap(lambda scale: output(x) * scale)(x[0, 0]),
            torch.autograd.functional.jacobian(output, x, vectorize=True),
        )

    compare(program, LAYERS["tanh"](), torch.randn(2, 1, 3))


def test_dispatch_modes_and_subclasses_see_each_step():
    layer, x = LAYERS["gru"]().to("tpu"), torch.randn(2, 2, 3).to("tpu")
    with Observer() as observer:
        observed = layer(x)[0]
    assert observer.seen.count(torch.ops.aten._thnn_fused_gru_cell.default) == 2
    pair = layer(TwoTensor(x, x.clone()))[0]
    torch.testing.assert_close(to_host([observed, pair.b]), to_host([layer(x)[0]] * 2))


def test_compile(fresh_dynamo):
    def program(device, layer, x):
        run = layer if device == "cpu" else torch.compile(layer, backend="tpu", fullgraph=True)
        results = tree_leaves(run(x))
        return results, torch.autograd.grad(loss_of(results), list(layer.parameters()))

    with torch._dynamo.config.patch(allow_rnn=True):
        compare(program, LAYERS["tanh"](), torch.randn(2, 2, 3))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_export_with_a_batch_of_any_size():
    def program(device, layer, x):
        shapes = [{1: torch.export.Dim("batch")}]
        exported = torch.export.export(layer, (x,), dynamic_shapes=shapes)
        other = x.repeat(1, 2, 1)
        return exported.module()(other), exported.run_decompositions().module()(other)

    compare(program, LAYERS["gru"](), torch.randn(2, 4, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, h, w: (x[:0], h, w), "sequence length to be larger than 0"),
        (lambda x, h, w: (x, h.cpu(), w), "Input and hidden tensors are not at the same device"),
        (lambda x, h, w: (x, h[:0], w), "Expected more hidden states"),
        (lambda x, h, w: (x, h, w[:3]), "incorrect number of RNN parameters"),
        (lambda x, h, w: (x[..., :2], h, w), "cannot be multiplied"),
        (lambda x, h, w: (x.double(), h, w), "same dtype"),
    ],
)
def test_bad_arguments_get_pytorchs_errors(change, message):
    layer = LAYERS["tanh"]().to("tpu")
    x, h = torch.zeros(4, 2, 3, device="tpu"), torch.zeros(1, 2, 5, device="tpu")
    with pytest.raises(RuntimeError, match=message):
        torch.rnn_tanh(*change(x, h, list(layer.parameters())), True, 1, 0.0, False, False, False)
