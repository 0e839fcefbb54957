"""What programs that were written for CUDA take for granted."""

import pickle
import random

import pytest
import torch
from support import EXACT, compare, fresh_copy, programs_built, to_host
from torch import nn


def test_the_type_of_one_tensor_converts_another():
    compare(lambda device, like: torch.arange(4).type(like.type()), torch.ones(2), **EXACT)


def test_share_memory_leaves_a_model_usable():
    compare(lambda device, model, x: model.share_memory()(x), nn.Linear(4, 2), torch.ones(3, 4))


def test_a_non_blocking_download_is_pinned_and_complete():
    host = (torch.arange(50.0, device="tpu") * 3).to("cpu", non_blocking=True)
    torch.tpu.synchronize()
    assert host.is_pinned() and torch.equal(host, torch.arange(50.0) * 3)


def test_a_shuffled_loader_works_under_a_default_device():
    with torch.device("tpu"):
        data = torch.utils.data.TensorDataset(torch.arange(12))
        generator = torch.Generator("tpu").manual_seed(0)
        loader = torch.utils.data.DataLoader(data, 4, shuffle=True, generator=generator)
        seen = torch.cat([batch for (batch,) in loader])
    assert sorted(to_host(seen).tolist()) == list(range(12))


def test_copies_of_a_used_generator_continue_its_stream():
    original = torch.Generator("tpu").manual_seed(5)
    torch.rand(7, device="tpu", generator=original)
    restored = torch.Generator("tpu").set_state(original.get_state())
    copies = [original.clone_state(), pickle.loads(pickle.dumps(original)), restored]
    expected = torch.rand(7, device="tpu", generator=original)
    for generator in copies:
        assert torch.equal(torch.rand(7, device="tpu", generator=generator), expected)


def test_a_solver_refuses_operands_on_two_devices():
    matrix, right = torch.eye(3), torch.ones(3, 2)
    for a, b in [(matrix.to("tpu"), right), (matrix, right.to("tpu"))]:
        with pytest.raises(RuntimeError, match="device"):
            torch.linalg.solve_triangular(a, b, upper=True)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_an_encoder_layer_infers_under_autocast(weights):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x, moved = torch.randn(2, 5, 16), fresh_copy(layer, "tpu").to(weights)
    with torch.inference_mode(), torch.autocast("tpu", dtype=torch.bfloat16):
        result = moved(x.to("tpu"))
    torch.testing.assert_close(to_host(result).float(), layer(x), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_step_away_from_zero_is_not_zero(dtype):
    zeros, targets = torch.zeros(2, dtype=dtype), torch.tensor([1, -1], dtype=dtype)
    compare(lambda device, a, b: torch.nextafter(a, b), zeros, targets, **EXACT)


def test_deterministic_mode_fills_new_memory():
    def program(device):
        grown = torch.ones(1, dtype=torch.int32, device=device).resize_(3)
        return torch.empty(2, device=device), torch.empty_strided((2,), (2,), device=device), grown

    torch.use_deterministic_algorithms(True)
    try:
        compare(program, equal_nan=True)
    finally:
        torch.use_deterministic_algorithms(False)


def test_isin_takes_a_python_number():
    compare(
        lambda device, x: (torch.isin(5, x), torch.isin(2, x, invert=True)), torch.tensor([1, 5])
    )


@pytest.mark.parametrize("length", [0, 1, 5])
def test_kaiser_window(length):
    compare(
        lambda device: [torch.kaiser_window(length, x, 8, device=device) for x in (False, True)]
    )


def test_singular_values_of_a_layer_sized_matrix_are_accurate():
    def program(device, matrix):
        u, s, vh = torch.linalg.svd(matrix, full_matrices=False)
        return s, u * s @ vh

    compare(program, torch.randn(192, 128), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_randomly_skipped_layers_settle():
    draw, x, counts = random.Random(0), torch.randn(4, 8), []
    cases = [[draw.random() > 0.1 for _ in range(12)] for _ in range(40)]

    def program(device, layers):
        optimizer, losses = torch.optim.AdamW(layers.parameters()), []
        for kept in cases:
            optimizer.zero_grad()
            hidden = x.to(device)
            for layer, keep in zip(layers, kept, strict=True):
                hidden = hidden + layer(hidden).tanh() if keep else hidden
            losses.append(hidden.square().mean())
            losses[-1].backward()
            optimizer.step()
            counts.append(programs_built())
        return losses

    compare(program, nn.ModuleList(nn.Linear(8, 8) for _ in range(12)), rtol=1e-3, atol=1e-4)
    assert counts[-1] - counts[-21] <= 4
