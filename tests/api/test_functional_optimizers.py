"""torch.tpu.optimizers, against torch.optim on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import counting, to_host
from torch.testing import assert_close
from torch.tpu import optimizers

from torch_tpu._internal.compile import TpuBackend

pytestmark = pytest.mark.usefixtures("unverified")

PAIRS = {
    "adamw": ("AdamW", "AdamW", {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    "sgd": ("Sgd", "SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    "nesterov": ("Sgd", "SGD", {"momentum": 0.9, "nesterov": True}),
    "muon": ("Muon", "Muon", {"adjust_lr_fn": "match_rms_adamw"}),
}


@pytest.mark.parametrize("name", PAIRS)
def test_steps_match_pytorchs(name):
    ours, theirs, options = PAIRS[name]
    exact = {"use_bfloat16_moments": False} if ours == "AdamW" else {}
    optimizer = getattr(optimizers, ours)(lr=0.1, **options, **exact)
    x = torch.randn(8, 4)
    group = optimizer.init_param_group({"x": x.to("tpu"), "idle": x.to("tpu")})
    reference = getattr(torch.optim, theirs)([x], lr=0.1, **options)
    for _ in range(3):
        x.grad = torch.randn(8, 4)
        reference.step()
        group = optimizer.step(group, {"x": x.grad.to("tpu"), "idle": None})
    # Muon orthogonalises in bfloat16.
    assert_close(group.params["x"].cpu(), x, atol=3e-3 if name == "muon" else 1e-5, rtol=0)
    assert to_host(group.opt_steps) == {"x": 3, "idle": 0}


def test_hyperparameters_are_fixed_and_an_overflow_skips_the_step():
    optimizer = optimizers.AdamW(found_inf=torch.ones((), device="tpu"), fused=True)
    group = optimizer.init_param_group({"x": torch.ones(2, device="tpu")})
    assert group.opt_state_v["x"].dtype == torch.bfloat16 and optimizer.defaults["lr"] == 1e-3
    optimizer(group, {"x": torch.full((2,), torch.inf, device="tpu")})
    assert group.params["x"].tolist() == [1, 1] and group.opt_steps["x"].item() == 0
    with pytest.raises(AttributeError, match="lr is fixed"):
        optimizer.lr = 1


@pytest.mark.parametrize("compiler", [None, TpuBackend(), lambda graph: graph])
def test_a_traced_step_is_one_program(compiler, fresh_dynamo):
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 6, bias=False), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 2)
    )
    model[2].bias.requires_grad_(False)
    ours, reference = copy.deepcopy(model).to("tpu"), torch.optim.AdamW(model.parameters(), 0.01)
    trainer = optimizers.SingleTraceTrainer(
        ours, optimizers.AdamW(0.01, use_bfloat16_moments=False), compiler
    )
    batches = [(torch.randn(rows, 4), torch.randn(rows, 2)) for rows in (5, 5, 5, 7)]
    step = trainer.make_compiled_train_step(*(x.to("tpu") for x in batches[0]))
    for x, y in batches:
        reference.zero_grad()
        (expected := F.mse_loss(model(x), y)).backward()
        reference.step()
        with counting() as grown:
            assert_close(step(x.to("tpu"), y.to("tpu")).cpu(), expected)
        assert grown["executions"] == 1
    assert_close(to_host(ours.state_dict()), model.state_dict(), atol=1e-4, rtol=1e-4)
    assert trainer.params["0.weight"] is ours[0].weight is trainer.param_group.params["0.weight"]


def test_without_an_optimiser_a_language_model_gets_its_gradients(fresh_dynamo):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=32, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model, ids = hf.LlamaForCausalLM(config), torch.randint(32, (2, 6))
    ours = copy.deepcopy(model).to("tpu")
    inputs = {"input_ids": ids.to("tpu"), "labels": ids.to("tpu"), "use_cache": False}
    loss = optimizers.SingleTraceTrainer(ours).make_compiled_train_step(inputs)(inputs)
    (expected := model(ids, labels=ids).loss).backward()
    assert_close(loss.cpu(), expected)
    assert_close([x.grad.cpu() for x in ours.parameters()], [x.grad for x in model.parameters()])


def test_a_hook_gives_the_loss_and_each_step_draws_anew(fresh_dynamo):
    model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout()).to("tpu")
    trainer = optimizers.SingleTraceTrainer(
        model, optimizers.Sgd(0.0), compute_loss_fn=lambda m, args, _: m(args[0]).sum() + args[1]
    )
    inputs = torch.ones(1, 4, device="tpu"), 1000
    step = trainer.make_compiled_train_step(inputs)
    first, second = step(inputs).item(), step(inputs).item()
    assert first != second and min(first, second) > 900
