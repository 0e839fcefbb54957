"""torch.compile on whole models, and through the libraries that call it."""

import pytest
import tiny_models
import torch
import transformers as hf
from support import assert_settled, compare, counting, programs_built

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def text():
    return {"input_ids": tiny_models.tokens(2, 12)}


def noise(channels):
    return torch.randn(2, channels, 8, 8)


def large_resnet():
    return hf.ResNetForImageClassification(hf.ResNetConfig()).eval()


MODELS = [
    (tiny_models.llama, text),
    (tiny_models.gpt2, text),
    (tiny_models.bert, text),
    (tiny_models.resnet, lambda: {"pixel_values": torch.randn(4, 3, 16, 16)}),
    pytest.param(
        large_resnet, lambda: {"pixel_values": torch.randn(2, 3, 64, 64)}, marks=pytest.mark.slow
    ),
    pytest.param(
        tiny_models.unet,
        lambda: {"sample": noise(3), "timestep": torch.tensor([3, 500])},
        marks=pytest.mark.slow,
    ),
    (
        lambda: tiny_models.diffusion_transformer().eval(),
        lambda: {
            "hidden_states": noise(4),
            "timestep": torch.tensor([3, 50]),
            "class_labels": torch.tensor([1, 2]),
        },
    ),
]


@pytest.mark.parametrize(("build", "make_inputs"), MODELS)
def test_outputs_gradients_and_buffers_match_eager_mode(build, make_inputs, unverified):
    inputs = make_inputs()

    def program(device, model, *values):
        if device == "tpu":
            model.compile(backend="tpu", fullgraph=True, dynamic=False)
        y = model(**dict(zip(inputs, values, strict=True)))[0]
        y.square().mean().backward()
        return y, [p.grad for p in model.parameters()], list(model.buffers())

    compare(program, build(), *inputs.values(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("config", [None, hf.CompileConfig()], ids=["default", "user's"])
def test_generate_with_a_static_cache(config):
    def program(device, model, prompt):
        options = (
            {"cache_implementation": "static", "compile_config": config} if device == "tpu" else {}
        )
        return model.generate(prompt, min_new_tokens=6, max_new_tokens=6, **options)

    compare(program, tiny_models.llama().eval(), tiny_models.tokens(1, 5))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
def test_trainer_compiles(tmp_path, unverified):
    def losses(**settings):
        torch.manual_seed(0)
        data = [{"input_ids": row, "labels": row} for row in tiny_models.tokens(12, 8)]
        arguments = hf.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            num_train_epochs=1,
            learning_rate=1e-2,
            logging_steps=1,
            save_strategy="no",
            **settings,
        )
        trainer = hf.Trainer(tiny_models.gpt2(), arguments, train_dataset=data)
        trainer.train()
        assert trainer.model.device.type == "tpu"
        return [entry["loss"] for entry in trainer.state.log_history[:3]]

    assert losses() == pytest.approx(losses(torch_compile=True), abs=1e-3)
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"] > 0


def test_a_diffusion_pipeline_settles_by_its_second_step(unverified):
    import diffusers

    decoder = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    pipe = diffusers.DiTPipeline(
        tiny_models.diffusion_transformer().eval(), decoder.eval(), diffusers.DDIMScheduler()
    )

    def sample(seed):
        generator = torch.Generator().manual_seed(seed)
        return pipe([1, 2], generator=generator, num_inference_steps=8, output_type="np").images

    expected = sample(0)
    pipe.to("tpu").transformer.compile(backend="tpu", fullgraph=True, dynamic=False)
    counts = []
    step = pipe.scheduler.step
    pipe.scheduler.step = lambda *arguments: counts.append(programs_built()) or step(*arguments)
    assert sample(0) == pytest.approx(expected, abs=1e-3)
    assert_settled(counts, after_step=2)
    with counting() as grown:
        sample(1)
    assert grown["programs"] == 0
