"""What fullgraph=True takes here, and Dynamo by default refuses."""

import pytest
import torch
from support import compare, counting

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "unverified")

LAYERS = {
    "lstm": lambda: torch.nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True, proj_size=4),
    "gru": lambda: torch.nn.GRU(3, 5, bias=False),
    "rnn": lambda: torch.nn.RNN(3, 5, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_stays_a_loop(name):
    def program(device, layer, x):
        run = torch.compile(layer, fullgraph=True) if device == "tpu" else layer
        output, state = run(x.requires_grad_())
        loss = output.square().sum() + sum(each.sum() for each in state)
        return output, state, torch.autograd.grad(loss, [x, *layer.parameters()])

    with counting() as grown:
        compare(program, LAYERS[name](), torch.randn(40, 30, 3), atol=1e-3)
    assert grown["executions"] == 1
    assert sum(torch._dynamo.utils.counters["graph_break"].values()) == 0


def test_an_lstm_takes_any_length_and_inference_mode():
    def program(device, layer, *inputs):
        run = torch.compile(layer, fullgraph=True) if device == "tpu" else layer
        with torch.inference_mode():
            return [run(x) for x in inputs]

    compare(program, torch.nn.LSTM(3, 4), *(torch.randn(steps, 2, 3) for steps in (5, 6, 300)))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2


def test_a_backward_pass_inside_the_function():
    def program(device, model, x):
        def step(x):
            loss = model(x).square().sum()
            loss.backward()
            return loss.detach()

        run = torch.compile(step, fullgraph=True) if device == "tpu" else step
        return run(x), run(x * 2), [each.grad for each in model.parameters()]

    compare(program, torch.nn.Linear(4, 3), torch.randn(2, 4))
    assert not torch._dynamo.config.trace_autograd_ops
