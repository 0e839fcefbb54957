"""Small random models of the architectures that people run on TPUs."""

import copy

import pytest
import tiny_models
import torch
import transformers as hf
from support import EXPERTS_REPOSITORY, counting
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("unverified")

NAMES = ["qwen3_moe", "qwen3_5", "gemma4", "gemma4_moe"]
GREEDY = {"do_sample": False, "eos_token_id": None}


def quick(*names):
    return [name if name in names else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]


def gradients(model, call, tokens):
    tokens = tokens.to(model.device)
    loss = call(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach().cpu()} | {
        name: x.grad.cpu() for name, x in model.named_parameters() if x.grad is not None
    }


def assert_same_gradients(model, on_device, call):
    tokens = tiny_models.tokens(2, 20)
    expected = gradients(model, model, tokens)
    assert_close(gradients(on_device, call, tokens), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", quick("qwen3_moe", "qwen3_5"))
def test_64_tokens_take_at_most_40_compiles(name):
    model, prompt = getattr(tiny_models, name)().eval(), tiny_models.tokens(1, 9)
    expected = model.generate(prompt, max_new_tokens=64, **GREEDY)
    with counting() as grown:
        actual = model.to("tpu").generate(prompt.to("tpu"), max_new_tokens=64, **GREEDY).cpu()
    assert_close(actual, expected)
    assert grown["programs"] <= 40


@pytest.mark.parametrize("name", quick("qwen3_moe"))
def test_compiled_generation(name, fresh_dynamo):
    model, prompt = getattr(tiny_models, name)().eval(), tiny_models.tokens(1, 9)
    settings = {"max_new_tokens": 64, "cache_implementation": "static", **GREEDY}
    expected = copy.deepcopy(model).generate(prompt, **settings)
    with counting() as grown:
        assert_close(model.to("tpu").generate(prompt.to("tpu"), **settings).cpu(), expected)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert grown["programs"] <= 40


@pytest.mark.parametrize("name", quick("qwen3_5", "gemma4_moe"))
def test_gradients(name):
    model = getattr(tiny_models, name)()
    on_device = copy.deepcopy(model).to("tpu")
    assert_same_gradients(model, on_device, on_device)


@pytest.mark.parametrize("name", quick())
def test_compiled_gradients_and_the_tpu_compiler(name, fresh_dynamo, verified):
    model = getattr(tiny_models, name)()
    on_device = copy.deepcopy(model).to("tpu")
    assert_same_gradients(model, on_device, torch.compile(on_device, fullgraph=True))


def test_qwen3_5_loads_from_its_multimodal_layout(tmp_path):
    vision = hf.Qwen3_5VisionConfig(
        depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=64
    )
    config = hf.Qwen3_5Config(text_config=tiny_models.qwen3_5_config(), vision_config=vision)
    model, prompt = hf.Qwen3_5ForConditionalGeneration(config).eval(), tiny_models.tokens(1, 9)
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        for kind in (hf.AutoModelForCausalLM, hf.AutoModelForImageTextToText):
            loaded = kind.from_pretrained(tmp_path, device_map="tpu")
            actual = loaded(prompt.to("tpu")).logits.cpu()
            assert_close(actual, model(prompt).logits, rtol=1e-4, atol=1e-4)


def test_kernel_config_gives_the_experts_a_mosaic_kernel(tmp_path, verified):
    model = tiny_models.qwen3_moe()
    model.save_pretrained(tmp_path)
    config = hf.KernelConfig({"Experts": f"{EXPERTS_REPOSITORY}:Experts"}, use_local_kernel=True)
    loaded = type(model).from_pretrained(tmp_path, device_map="tpu").train()
    # from_pretrained(kernel_config=...) fails for any local kernel in Transformers 5.27.
    loaded.set_use_kernels(True, config)
    assert_same_gradients(model, loaded, loaded)

    routed = [torch.randn(4, 64), torch.zeros(4, 2).long(), torch.rand(4, 2)]
    torch.tpu.export_stablehlo(loaded.model.layers[0].mlp.experts, routed, tmp_path / "a.mlir")
    assert "tpu_custom_call" in (tmp_path / "a.mlir").read_text()


@pytest.mark.slow
def test_kernelize_with_torch_compile_in_bfloat16(fresh_dynamo, verified):
    import kernels

    experts = tiny_models.gemma4_moe().model.layers[0].experts.bfloat16()
    routed = [torch.randn(200, 64).bfloat16(), torch.randint(8, (200, 2)), torch.rand(200, 2)]
    expected = experts(*routed).float()
    layer = kernels.LocalLayerRepository(EXPERTS_REPOSITORY, layer_name="Experts")
    with kernels.use_kernel_mapping({"Experts": {"tpu": layer}}):
        kernels.kernelize(
            experts.to("tpu"), mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE
        )
    assert "forward" in vars(experts)
    actual = torch.compile(experts, fullgraph=True)(*(x.to("tpu") for x in routed)).cpu()
    assert (actual - expected).norm() < 0.02 * expected.norm()
