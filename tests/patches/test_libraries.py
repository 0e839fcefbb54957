"""Libraries around Transformers, unchanged, on small random models."""

import copy
import importlib

import pytest
import safetensors.torch
import tiny_models
import torch
import transformers as hf
from support import EXACT, EXPERTS_REPOSITORY, SMOL, counting, to_host
from tiny_models import tokens
from torch.testing import assert_close

# Other tests compile these architectures for a TPU.
pytestmark = pytest.mark.usefixtures("unverified")


@pytest.mark.parametrize("device", ["tpu", "tpu:0", 0, torch.device("tpu")])
def test_safetensors_loads_onto_the_device(device, tmp_path):
    saved = {"a": torch.randn(4, 3).bfloat16(), "b": torch.arange(5)}
    safetensors.torch.save_file({k: x.to("tpu") for k, x in saved.items()}, tmp_path / "file")
    assert_close(to_host(safetensors.torch.load_file(tmp_path / "file", device)), saved, **EXACT)
    with safetensors.safe_open(tmp_path / "file", "pt", device) as file:
        assert isinstance(file, safetensors.safe_open) and file.keys() == ["a", "b"]
        assert file.get_slice("a").get_shape() == [4, 3]
        assert_close(to_host(file.get_slice("a")[1:, :2]), saved["a"][1:, :2], **EXACT)
    with safetensors.safe_open(tmp_path / "file", framework="pt") as file:
        assert isinstance(file, safetensors.safe_open) and file.get_tensor("b").is_cpu


def test_save_pretrained_keeps_weights_tied(tmp_path):
    model = tiny_models.gpt2()
    expected = copy.deepcopy(model.state_dict())
    model.to("tpu").save_pretrained(tmp_path)
    assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "model.safetensors")
    loaded = type(model).from_pretrained(tmp_path, device_map="tpu")
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_close(to_host(dict(loaded.state_dict())), dict(expected), **EXACT)


def train(model, folder, resume=None, **options):
    rows = torch.randint(3, 200, (16, 12), generator=torch.Generator().manual_seed(0))
    arguments = hf.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        logging_steps=1,
        save_steps=2,
        disable_tqdm=True,
        **options,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = hf.Trainer(model, arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.slow
def test_trainer_in_bfloat16_follows_the_cpu(tmp_path):
    options = {"bf16": True, "gradient_checkpointing": True}
    reference = tiny_models.gpt2()
    model = copy.deepcopy(reference)
    losses = train(model, tmp_path / "tpu", **options)
    assert losses == pytest.approx(train(reference, tmp_path, use_cpu=True, **options), rel=2e-3)
    assert (model.device.type, reference.device.type) == ("tpu", "cpu")


def test_trainer_resumes_exactly_with_dropout(tmp_path):
    options = {"bf16": True, "gradient_checkpointing": True}
    whole, resumed = tiny_models.gpt2(dropout=0.2), tiny_models.gpt2(dropout=0.2)
    losses = train(whole, tmp_path, **options)
    checkpoint = tmp_path / "checkpoint-2"
    assert train(resumed, tmp_path / "again", checkpoint, **options) == losses
    assert_close(to_host(list(resumed.parameters())), to_host(list(whole.parameters())), **EXACT)

    # As a checkpoint from a GPU would be.
    (checkpoint / "rng_state_tpu.pth").unlink()
    others = train(resumed, tmp_path / "without", checkpoint, **options)
    assert others[:2] == losses[:2] and others != losses


def test_lora_is_trained_saved_and_loaded_again(tmp_path):
    import peft

    base, batch = tiny_models.llama(), tokens(2, 8)
    reference = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=4))
    model = copy.deepcopy(reference).to("tpu")
    for each in (reference, model):
        optimizer, ids = torch.optim.SGD(each.parameters(), 0.1), batch.to(each.device)
        for _ in range(2):
            each(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    expected = reference(batch).logits
    assert not torch.allclose(base(batch).logits, expected, atol=0.1)
    for device in ("cpu", "tpu"):
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base).to(device), tmp_path)
        assert loaded.device.type == device
        assert_close(loaded(batch.to(device)).logits.cpu(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_sft_trainer_follows_the_cpu(tmp_path):
    import datasets
    import trl

    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL)
    reference = tiny_models.llama()
    reference.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    data = datasets.Dataset.from_dict({"text": ["The sea is wide.", "A cat sat on a mat."] * 3})

    def losses(model, **options):
        arguments = trl.SFTConfig(
            tmp_path, max_steps=3, per_device_train_batch_size=2, logging_steps=1, **options
        )
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    model = copy.deepcopy(reference)
    actual = losses(model, bf16=False)
    assert model.device.type == "tpu" and len(actual) == 3
    assert actual == pytest.approx(losses(reference, bf16=False, use_cpu=True), rel=1e-4)


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_trains_as_on_the_cpu(precision, package, tmp_path):
    lightning = importlib.import_module(package)

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            prediction = self.layer(batch)
            self.seen = prediction.device.type, prediction.dtype
            return (prediction.float() - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    reference, data = Regression(), torch.utils.data.DataLoader(torch.randn(12, 4), 4)
    model = copy.deepcopy(reference)
    options = {"default_root_dir": tmp_path, "max_epochs": 2, "logger": False}
    lightning.Trainer(accelerator="tpu", precision=precision, **options).fit(model, data)
    lightning.Trainer(precision=precision, **options).fit(reference, data)
    dtype = torch.float32 if precision == "32-true" else torch.bfloat16
    assert (model.seen, reference.seen) == (("tpu", dtype), ("cpu", dtype))
    limit = 4 * torch.finfo(dtype).eps
    assert_close(model.layer.weight, reference.layer.weight, rtol=limit, atol=limit)
    with pytest.raises(ValueError, match=r"devices=\[0, 3\].* has 1 device"):
        lightning.Trainer(accelerator="tpu", devices=[0, 3])


@pytest.mark.slow
def test_flux_draws_the_cpus_picture_eager_and_compiled(fresh_dynamo):
    import diffusers

    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, shift_factor=0.1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler, vae, None, None, None, None, transformer)
    prompt = {"prompt_embeds": torch.randn(1, 6, 32), "pooled_prompt_embeds": torch.randn(1, 32)}

    def draw():
        return pipe(
            **{name: x.to(pipe.device) for name, x in prompt.items()},
            height=16,
            width=16,
            num_inference_steps=4,
            generator=torch.Generator().manual_seed(0),
            output_type="np",
        ).images

    expected = draw()
    pipe.to("tpu")
    assert_close(draw(), expected, rtol=0, atol=1e-4)
    pipe.transformer.compile(fullgraph=True)
    assert_close(draw(), expected, rtol=0, atol=1e-4)
    with counting() as grown:
        draw()
    assert grown["programs"] == 0


def test_experts_are_offered_to_kernels_that_ask_for_them():
    import kernels

    experts = tiny_models.qwen3_moe().model.layers[0].mlp.experts
    assert experts.kernel_layer_name == "Experts" and not experts.kernel_condition(experts)
    layer = kernels.LocalLayerRepository(EXPERTS_REPOSITORY, layer_name="Experts")
    with kernels.use_kernel_mapping({"Experts": {"tpu": layer}}):
        assert experts.kernel_condition(experts)
        experts._is_expert_parallel = True
        assert not experts.kernel_condition(experts)


def test_an_offloaded_cache_gives_the_same_tokens():
    model, prompt = tiny_models.llama().eval(), tokens(1, 5)
    expected = model.generate(prompt, max_new_tokens=3)
    options = {"max_new_tokens": 3, "cache_implementation": "offloaded"}
    assert torch.equal(to_host(model.to("tpu").generate(prompt.to("tpu"), **options)), expected)


@pytest.mark.parametrize("use_stream", [False, True])
def test_diffusers_offloads_layers_in_groups(use_stream):
    from diffusers.hooks import apply_group_offloading

    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    with torch.no_grad():
        expected = model(x := torch.randn(3, 4))
        apply_group_offloading(
            model, torch.device("tpu"), offload_type="leaf_level", use_stream=use_stream
        )
        for _ in range(2):
            assert_close(to_host(model(x.to("tpu"))), expected)
