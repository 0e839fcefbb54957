"""Training with quantised weights, products and optimisers."""

import copy

import peft
import pytest
import torch
from schemes import build, load, nf4
from support import compare, counting

TOKENS = torch.arange(32).view(2, 16)


def train_adapters(model, steps=3):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    model = peft.get_peft_model(model, config).train()
    trained = [x for x in model.parameters() if x.requires_grad]
    for x in trained:
        x.data.copy_(torch.randn(x.shape, generator=torch.Generator().manual_seed(x.numel())) / 20)
    optimizer, tokens, losses = torch.optim.SGD(trained, 0.1), TOKENS.to(model.device), []
    for _ in range(steps):
        with counting() as grown:
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses, grown["executions"]


def test_qlora_matches_the_cpu_in_the_executions_of_lora(tmp_path):
    reference = nf4(build(), tmp_path, bnb_4bit_use_double_quant=True)
    losses, executions = train_adapters(load(tmp_path, "tpu"))
    assert losses == pytest.approx(train_adapters(reference)[0], abs=1e-4)
    # Plain LoRA takes two: the model reads its mask back, and the loop its loss.
    assert losses[-1] < losses[0] and executions <= 2


def test_qlora_on_lengths_that_change_settles_with_no_warning(tmp_path, recwarn, unverified):
    nf4(build(), tmp_path, bnb_4bit_use_double_quant=True)
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(load(tmp_path, "tpu")), config)
    optimizer = torch.optim.AdamW(x for x in model.train().parameters() if x.requires_grad)
    for step in range(30):
        tokens = torch.randint(64, (2, 17 + step * 7 % 15)).to("tpu")
        with counting() as grown:
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert grown["programs"] == 0 or step < 10
    assert not [each for each in recwarn if "keeps compiling" in str(each.message)]


def test_float8_training_matches_its_emulation():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def program(device, model, x):
        convert_to_float8_training(model, config=Float8LinearConfig(emulate=device == "cpu"))
        y = model(x.requires_grad_())
        return y, torch.autograd.grad(y, [x, *model.parameters()], x.flip(0))

    compare(program, torch.nn.Sequential(torch.nn.Linear(32, 32)), torch.randn(16, 32), atol=1e-4)


@pytest.mark.parametrize(
    "name",
    ["AdamW8bit", *(pytest.param(x, marks=pytest.mark.slow) for x in ("Lion8bit", "AdEMAMix8bit"))],
)
def test_an_optimiser_of_8_bits_stays_on_the_device(name):
    import bitsandbytes

    model, x, weights = torch.nn.Linear(100, 50), torch.randn(8, 100), []
    for each in (copy.deepcopy(model), copy.deepcopy(model).to("tpu")):
        optimizer = getattr(bitsandbytes.optim, name)(each.parameters(), lr=1e-3)
        for _ in range(4):
            with counting() as grown:
                optimizer.zero_grad()
                each(x.to(each.weight.device)).square().sum().backward()
                optimizer.step()
                torch.tpu.synchronize()
        weights.append(each.weight.cpu() - model.weight)
    state = optimizer.state[each.weight]["state1"]
    assert (state.dtype, state.device.type) == (torch.uint8, "tpu")
    assert grown["executions"] <= 2 and grown["programs"] == grown["bytes_to_host"] == 0
    # The CPU's kernel finds codes in a table of 65,536 steps, and so some differ by one.
    assert (weights[0] - weights[1]).norm() < 0.03 * weights[0].norm()
