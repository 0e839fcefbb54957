"""Llama, GPT-2 and BERT, forward and backward, and optimisers."""

import copy
import math

import pytest
import tiny_models
import torch
from support import assert_settled, compare, counting, programs_built, to_host
from tiny_models import tokens


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bert"])
def test_losses_and_gradients_match_the_cpu(architecture):
    def program(device, model, ids, mask):
        labels = ids[:, 0] % 2 if architecture == "bert" else ids.masked_fill(mask == 0, -100)
        output = model(ids, attention_mask=mask, labels=labels)
        output.loss.backward()
        return output.loss, output.logits, [p.grad for p in model.parameters()]

    mask = (torch.arange(24) < torch.tensor([[24], [17], [9]])).long()
    compare(program, getattr(tiny_models, architecture)(), tokens(3, 24), mask, atol=1e-4)


def train(model, batches, device, read_each_loss):
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    losses, counts = [], []
    for batch in batches:
        ids = batch.to(device)
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item() if read_each_loss else loss.detach())
        counts.append(programs_built())
    losses = [float(loss) for loss in losses]
    return losses, [*counts, programs_built()]


@pytest.mark.parametrize("read_each_loss", [False, True])
def test_gpt2_trains_for_50_steps_as_on_the_cpu(read_each_loss, record_property):
    model = tiny_models.gpt2()
    batches = (tokens(50, 4, 1) + torch.arange(32)) % 50 + 3
    expected, _ = train(model, batches, "cpu", True)
    with counting() as grown:
        losses, counts = train(model, batches, "tpu", read_each_loss)
    record_property("distance", math.dist(losses, expected))
    assert losses == pytest.approx(expected, abs=1e-3)
    assert losses[-1] < losses[0] / 2
    assert_settled(counts, after_step=3)
    assert grown["executions"] <= 3 * len(batches)


def test_training_with_dropout_under_autocast_learns_and_settles():
    model = tiny_models.gpt2(dropout=0.1).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    ids, losses, counts = tokens(4, 16).to("tpu"), [], []
    for _ in range(20):
        with torch.autocast("tpu", torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        counts.append(programs_built())
    assert losses[-1] < losses[0] / 2
    assert_settled(counts, after_step=3)


@pytest.mark.parametrize(
    "kind, options",
    [
        ("AdamW", {"fused": True}),
        ("AdamW", {"fused": True, "amsgrad": True, "maximize": True, "betas": (0.0, 0.9)}),
        ("AdamW", {"foreach": False}),
        ("Adam", {"fused": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("RMSprop", {}),
    ],
)
def test_optimizers_match_the_cpu(kind, options):
    def program(device, layer, x):
        optimizer = getattr(torch.optim, kind)(layer.parameters(), lr=0.01, **options)
        for _ in range(4):
            layer(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return list(layer.parameters())

    compare(program, torch.nn.Linear(5, 3), torch.randn(7, 5))


def test_fused_adamw_unscales_and_skips_a_step_that_overflowed():
    def program(device, x):
        results = []
        for overflowed in (0.0, 1.0):
            weight = torch.nn.Parameter(x.clone())
            weight.grad = x * 8
            optimizer = torch.optim.AdamW([weight], torch.tensor(0.1, device=device), fused=True)
            optimizer.grad_scale = torch.tensor(8.0, device=device)
            optimizer.found_inf = torch.tensor(overflowed, device=device)
            optimizer.step()
            results += [weight, optimizer.state[weight]["exp_avg"]]
        return results

    compare(program, torch.randn(6))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_dropout(reentrant):
    x = torch.ones(64).to("tpu").requires_grad_()
    y = torch.utils.checkpoint.checkpoint(torch.nn.Dropout(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(*to_host([y, x.grad]))
