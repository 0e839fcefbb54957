"""Planning a run: one rank's programs are traced without weights, and compiled or estimated."""

import json
import sys

import pytest
import tiny_models
import torch
import torch.distributed as dist
import torch.nn.functional as F
from conftest import HAS_LIBTPU
from support import counting
from torch import nn

from torch_tpu.__main__ import main

GIB = 2**30


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False, device="meta", dtype=torch.bfloat16)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    def run(model, *arguments):
        if not isinstance(model, str):
            model.config.save_pretrained(tmp_path)
            model = str(tmp_path)
        monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
        monkeypatch.setattr(sys, "argv", ["torch-tpu", "plan", model, *arguments])
        return main(), *capsys.readouterr()

    return run


def test_a_module_larger_than_this_machine_is_planned_without_running():
    model = linear(2**17, 2**16)
    with counting() as grown:
        plan = torch.tpu.plan(model, meta(8, 2**17))
    assert plan.fits and plan.memory.weights == 16 * GIB
    assert (plan.compiled, plan.estimated) == (HAS_LIBTPU, not HAS_LIBTPU)
    assert ("an estimate of our own" in str(plan)) == plan.estimated
    assert plan.flops == 2 * 8 * 2**33
    assert 16 * GIB <= plan.bytes_moved < 17 * GIB
    assert plan.estimated_seconds == pytest.approx(16 * GIB / 1.64e12, rel=0.01)
    assert "estimate" in str(plan) and "not run" in str(plan)
    assert grown["executions"] == 0 and model.weight.is_meta


def test_what_does_not_fit_names_the_cause_and_a_target_that_holds_it():
    plan = torch.tpu.plan(linear(2**17, 2**16), meta(8, 2**17), target="V5E-1")
    assert not plan.fits and plan.smallest_target == "v6e-1"
    assert "The most goes to weights" in str(plan)


def test_temporaries_that_do_not_fit_are_found():
    plan = torch.tpu.plan(lambda x: (x @ x.T).sort().values.sum(), meta(2**19, 128))
    assert not plan.fits and plan.smallest_target is None
    assert plan.memory.temporaries > 400 * GIB


def test_temporaries_are_those_that_live_at_once():
    def chain(x):
        for _ in range(8):
            x = ((x @ x) * 2 + 1).tanh()
        return x.sum()

    x = meta(4096, 4096, dtype=torch.float32)
    assert x.nbytes <= torch.tpu.plan(chain, x).memory.temporaries <= 3.1 * x.nbytes


def test_training_counts_the_optimiser_and_what_lives_between_programs():
    def step(model, optimizer, x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    model = linear(4096, 4096)
    plan = torch.tpu.plan(step, model, torch.optim.AdamW(model.parameters()), meta(16, 4096))
    weights = model.weight.nbytes
    assert (plan.memory.weights, plan.memory.optimizer_state) == (weights, 2 * weights)
    assert weights <= plan.memory.between_programs < 1.1 * weights
    assert plan.executions == 2 and plan.flops == 2 * 2 * 16 * 4096**2


def test_flops_cover_attention_loops_and_kernels():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    # Long enough to be a Pallas kernel, of which XLA counts nothing.
    assert torch.tpu.plan(attend, meta(1, 2, 1024, 128)).flops == 2 * 4 * 128 * 1024 * 1025 / 2

    import jax

    @torch.tpu.pallas.jax_op("planned::power")
    def power(x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda y, _: (y @ x, None), x, length=7)[0]

    assert torch.tpu.plan(lambda x: power(x), meta(128, 128)).flops == 7 * 2 * 128**3


def test_a_compiled_module_is_planned(fresh_dynamo):
    plan = torch.tpu.plan(torch.compile(lambda m, x: m(x).relu()), linear(256, 128), meta(8, 256))
    assert plan.executions == 1 and plan.flops == 2 * 8 * 256 * 128


def test_the_host_reads_what_is_known_and_guesses_the_rest():
    seen = []

    def step(mask, unknown):
        total = mask.cumsum(0)
        torch.tpu.synchronize()
        seen.append(((total * 2).tolist(), unknown.sum().item()))

    plan = torch.tpu.plan(step, torch.ones(3), meta(4))
    assert seen[-1] == ([2, 4, 6], 0) and plan.guessed_reads == 1


def test_ops_that_would_fall_back_are_listed():
    plan = torch.tpu.plan(torch.linalg.eig, meta(4, 4, dtype=torch.float32))
    assert plan.fallbacks == ["aten::linalg_eig"]


def test_real_tensors_and_random_numbers_are_left_alone():
    real, leaked, state = torch.ones(3, device="tpu"), [], torch.tpu.get_rng_state()
    torch.tpu.plan(lambda x: leaked.append(x * real * torch.rand_like(x)), meta(3))
    with pytest.raises(RuntimeError, match="cannot write to a real tensor"):
        torch.tpu.plan(lambda x: real.add_(x), meta(3))
    assert real.tolist() == [1, 1, 1] and torch.equal(state, torch.tpu.get_rng_state())
    with pytest.raises(RuntimeError, match="made while a run was being planned"):
        leaked[0].cpu()


def test_no_way_of_reaching_a_real_tensor_loses_it(tmp_path):
    large = torch.ones(5 << 20)
    torch.save(large, tmp_path / "large.pt")
    loaded = torch.load(tmp_path / "large.pt", map_location="tpu")
    on_host, on_device = nn.Linear(2048, 4096), nn.Linear(2, 2).to("tpu")
    weights, peak = on_device.weight.tolist(), torch.tpu.max_memory_allocated()
    torch.tpu.plan(lambda x, y: x.sum() + y.sum(), loaded, meta(2**30))
    assert torch.tpu.max_memory_allocated() == peak
    for step in (
        lambda: loaded.resize_(6 << 20),
        lambda: loaded.set_(loaded * 2),
        lambda: on_device.half(),
        lambda: on_host.to("tpu"),
    ):
        with pytest.raises(RuntimeError, match="being planned"):
            torch.tpu.plan(step)
    torch.tpu.plan(lambda: setattr(on_device.weight, "grad", on_device.weight.detach() * 2))
    with pytest.raises(RuntimeError, match="has no values"):
        torch.optim.SGD(on_device.parameters()).step()
    assert torch.equal(loaded.cpu(), large) and on_device.weight.tolist() == weights
    assert on_host.weight.is_cpu


def test_a_compiled_function_still_works_after_its_results_were_read_in_a_plan(fresh_dynamo):
    function, x = torch.compile(lambda x, y: (x.sin() + 3, y * 2 + 1)), torch.zeros(4)
    torch.tpu.plan(lambda x, y: function(x, y)[1].tolist(), x, x + 1)
    assert [y.tolist() for y in function(x.to("tpu"), x.to("tpu"))] == [[3] * 4, [1] * 4]


@pytest.mark.parametrize("fused", [False, True])
def test_prepare_runs_in_a_process_group(fused):
    def step(x):
        dist.all_reduce(x.mul_(2))

    step = torch.tpu.distributed.spmd_safe(step) if fused else step
    sizes = []
    plan = torch.tpu.plan(
        step, meta(1024), target="v6e:2x4", prepare=lambda x: sizes.append(dist.get_world_size())
    )
    assert sizes == [8] and not dist.is_initialized()
    assert plan.executions == (1 if fused else 2)
    assert (plan.collectives["all-reduce"].count, plan.collectives["all-reduce"].bytes) == (1, 2048)


def test_the_command_plans_decoding_with_sharded_experts(command):
    model = tiny_models.qwen3_moe(moe_intermediate_size=256, num_local_experts=16)
    status, out, _ = command(model, "--target", "v6e-4", "--experts", "4", "--batch", "4", "--json")
    plan, config = json.loads(out), model.config
    sizes = {name: 2 * x.numel() for name, x in model.named_parameters()}
    expected = sum(size / (4 if "experts" in name else 1) for name, size in sizes.items())
    assert status == 0 and plan["memory"]["weights"] == expected
    cache = 2 * config.num_hidden_layers * 4 * config.num_key_value_heads * 1024 * 2
    assert plan["memory"]["cache"] == pytest.approx(
        cache * model.model.layers[0].self_attn.head_dim, rel=0.01
    )
    assert plan["collectives"]["all-reduce"]["count"] == config.num_hidden_layers
    assert plan["fallbacks"] == [] and plan["guessed_reads"] == 0


def test_the_command_plans_training_with_fsdp(command):
    model = tiny_models.llama()
    model.config.tie_word_embeddings = True
    layout = ["--target", "v6e-4", "--tensor", "2"]
    status, out, _ = command(model, *layout, "--train", "--sequence", "16")
    assert status == 0 and "tensor parallel over 2, FSDP over 2" in out and "reduce-scatter" in out


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--target", "v9"], "choose one of v4-8, v5e-1"),
        (["--target", "v6e-8", "--tensor", "8"], "allow a --tensor that divides"),
        (["--tensor", "2"], "does not divide the 1 chips"),
        (["--target", "v6e-4", "--experts", "2"], "has 0 experts"),
        (["--checkpointing"], "needs --train"),
    ],
)
def test_the_command_explains_a_wrong_request(command, arguments, message):
    status, out, error = command(tiny_models.llama(), *arguments)
    assert (status, out) == (2, "") and message in error


def test_the_command_explains_a_missing_or_broken_model(command, tmp_path):
    assert "there is no file" in command(str(tmp_path / "config.json"))[2]
    (tmp_path / "config.json").write_text("{")
    assert "cannot read the configuration" in command(str(tmp_path))[2]


def test_the_command_refuses_a_model_that_is_too_large(command, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 2**20 + 2**18}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, out, _ = command(
        str(tmp_path / "config.json"), "--target", "v5e-1", "--sequence", "128"
    )
    assert status == 1 and "Does not fit on v5e-1" in out and "holds it is v6e-1" in out
