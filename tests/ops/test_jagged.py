import pytest
import torch
import torch.nn.functional as F
from support import assert_settled, compare, programs_built


def offsets_of(*lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def reduced(_, values, offsets):
    x = torch.nested.nested_tensor_from_jagged(values.requires_grad_(), offsets, max_seqlen=8)
    results = [x.to_padded_tensor(-1), x.amax(1), x.softmax(1).values(), x.softmax(-1).values()]
    sum(y.square().sum() for y in results).backward()
    # PyTorch has no derivative for sums along the ragged dimension.
    return results, values.grad, x.sum(1), x.mean(1), x.argmax(1)


def attended(device, values, offsets, causal=True):
    """The CPU takes one sequence at a time."""
    values.requires_grad_()
    if device == "cpu":
        parts = [x.transpose(0, 1) for x in values.split(offsets.diff().tolist())]
        parts = [F.scaled_dot_product_attention(x, x * 2, -x, is_causal=causal) for x in parts]
        result = torch.cat(parts, 1).transpose(0, 1)
    else:
        x = torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)
        result = F.scaled_dot_product_attention(x, x * 2, -x, is_causal=causal)
        result = result.transpose(1, 2).values()
    result.square().sum().backward()
    return result, values.grad


@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal):
    compare(lambda *given: attended(*given, causal), torch.randn(9, 2, 5), offsets_of(3, 0, 1, 5))


@pytest.mark.parametrize("program", [reduced, attended])
def test_lengths_may_change(program):
    counts = []
    for lengths in [(7, 8, 6), (8, 7, 7), (8, 8, 7), (3, 8, 8), (8, 4, 8)]:
        compare(program, torch.randn(sum(lengths), 2, 4), offsets_of(*lengths), atol=1e-4)
        counts.append(programs_built())
    assert_settled(counts, 3)


@pytest.mark.filterwarnings("ignore:.*prototype")
def test_the_strided_layout_names_the_one_that_works():
    with pytest.raises(NotImplementedError, match=r"layout=torch\.jagged"):
        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]).to("tpu")
