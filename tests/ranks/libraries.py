"""Transformers, Diffusers and Accelerate, as their own manuals use them."""

import gc
import os

import tiny_models
import torch
import torch.distributed as dist
import transformers as hf
from support import EXPERTS_REPOSITORY
from torch.testing import assert_close
from transformers.distributed import DistributedConfig

from ranks import training


def saved(model, name):
    folder = os.path.join(os.environ["JOB_FOLDER"], name)
    if dist.get_rank() == 0:
        # Transformers would wait for the other ranks in save_pretrained.
        from safetensors.torch import save_model

        os.makedirs(folder)
        if isinstance(model, hf.PreTrainedModel):
            model.config.save_pretrained(folder)
            save_model(model, os.path.join(folder, "model.safetensors"))
        else:
            model.save_pretrained(folder)
    dist.barrier()
    return folder


def holds_a_share(model, load_and_run, size):
    """Gives the result, if this rank's device never held much more than its share of `model`."""
    gc.collect()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    result = load_and_run()
    share = (torch.tpu.max_memory_allocated() - before) / sum(x.nbytes for x in model.parameters())
    print(f"rank {dist.get_rank()} peaked at {share:.2f} of {type(model).__name__}")
    assert share < 1 / size + 0.3, share
    return result


def generates_alike(model, config, size):
    folder, prompt = saved(model, type(model).__name__), tiny_models.tokens(1, 5)
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}

    def load_and_run():
        sharded = type(model).from_pretrained(folder, distributed_config=config)
        assert sharded.device.type == "tpu"
        return sharded.generate(prompt.to("tpu"), **settings).cpu()

    assert_close(
        holds_a_share(model, load_and_run, size), model.eval().generate(prompt, **settings)
    )


def transformers_tensor_parallel(rank, size):
    config = hf.LlamaConfig(
        vocab_size=212,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.1,
    )
    generates_alike(hf.LlamaForCausalLM(config), DistributedConfig(tp_size=size), size)


def transformers_expert_parallel(rank, size):
    model = tiny_models.qwen3_moe(moe_intermediate_size=256, num_local_experts=16)
    generates_alike(model, DistributedConfig(tp_size=size, ep_size=size), size)


def expert_parallel_with_the_kernel(rank, size):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    from kernels import get_local_kernel

    forward = get_local_kernel(EXPERTS_REPOSITORY).layers.Experts.forward
    ALL_EXPERTS_FUNCTIONS.register("megablox", forward)
    model, prompt = tiny_models.qwen3_moe().eval(), tiny_models.tokens(2, 5)
    sharded = type(model).from_pretrained(
        saved(model, "kernel"),
        distributed_config=DistributedConfig(tp_size=size, ep_size=size),
        experts_implementation="megablox",
    )
    with torch.no_grad():
        assert_close(
            sharded(prompt.to("tpu")).logits.cpu(), model(prompt).logits, rtol=1e-4, atol=1e-4
        )


def expert_parallel_training(rank, size):
    """Here the tokens travel by uneven all-to-all."""
    model, tokens = tiny_models.qwen3_moe(), tiny_models.tokens(2, 8)
    config = DistributedConfig(tp_size=size, ep_size=size, ep_implementation="all_to_all")
    sharded = (
        type(model).from_pretrained(saved(model, "training"), distributed_config=config).train()
    )
    model(tokens, labels=tokens).loss.backward()
    sharded(tokens.to("tpu"), labels=tokens.to("tpu")).loss.backward()
    actual, expected = (
        each.model.layers[0].mlp.experts.down_proj.grad for each in (sharded, model)
    )
    assert_close(actual.full_tensor().cpu(), expected, rtol=1e-4, atol=1e-5)


def diffusers_tensor_parallel(rank, size):
    import diffusers

    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=4,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(8, 12, 12),
    ).eval()
    inputs = {
        "hidden_states": torch.randn(1, 8, 4),
        "encoder_hidden_states": torch.randn(1, 4, 8),
        "pooled_projections": torch.randn(1, 8),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.rand(8, 3),
        "txt_ids": torch.zeros(4, 3),
    }
    folder = saved(model, "flux")

    @torch.no_grad()
    def load_and_run():
        config = diffusers.TensorParallelConfig(tp_degree=size)
        sharded = type(model).from_pretrained(folder, parallel_config=config)
        return sharded(**{name: x.to("tpu") for name, x in inputs.items()}).sample.cpu()

    assert_close(
        holds_a_share(model, load_and_run, size), model(**inputs).sample, rtol=1e-4, atol=1e-5
    )


def accelerate_trains_one_model(rank, size):
    from accelerate import Accelerator

    accelerator = Accelerator()
    assert (accelerator.num_processes, accelerator.process_index) == (size, rank)
    model = training.network()
    model, optimizer = accelerator.prepare(model, training.optimizer_of(model))
    for number in range(training.STEPS):
        training.step(model, optimizer, number, accelerator.device, rank, size)
    accelerator.wait_for_everyone()
    assert_close(training.weights(model), training.alone())
    assert accelerator.gather(torch.tensor([rank], device="tpu")).tolist() == list(range(size))


def trainer_trains_one_model(rank, size, **options):
    model, tokens = tiny_models.llama(), tiny_models.tokens(4, 8)
    reference = tiny_models.llama()
    reference.load_state_dict(model.state_dict())
    # At 0.1 a step is six times the embeddings, and the CPU itself ends 1.4e-5 from float64.
    rate = 0.02
    optimizer = torch.optim.SGD(reference.parameters(), lr=rate)
    for _ in range(2):
        reference(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    arguments = hf.TrainingArguments(
        os.path.join(os.environ["JOB_FOLDER"], "trainer"),
        per_device_train_batch_size=4 // size,
        max_steps=2,
        optim="sgd",
        learning_rate=rate,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        disable_tqdm=True,
        **options,
    )
    samples = [{"input_ids": row, "labels": row} for row in tokens]
    hf.Trainer(model, arguments, train_dataset=samples).train()
    assert model.device.type == "tpu"
    assert_close(training.weights(model), training.weights(reference))


def trainer_with_fsdp(rank, size):
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()
    trainer_trains_one_model(rank, size, fsdp=True, fsdp_config={"version": 2})


def lightning_with_ddp(rank, size):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = training.network()

        def training_step(self, x):
            assert x.device.type == "tpu"
            return (self.model(x) - x.sin()).square().mean()

        def configure_optimizers(self):
            return training.optimizer_of(self.model)

    batches = [training.batch_of(number).chunk(size)[rank] for number in range(training.STEPS)]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="tpu", devices=size, strategy="ddp", max_epochs=1, **quiet
    )
    trainer.fit(task := Task(), iter(batches))
    assert_close(training.weights(task.model), training.alone())
