"""The workloads of `peers.py`, each of which runs on this backend and on its peers."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The future of AI is"


@dataclasses.dataclass(frozen=True)
class System:
    device: str
    compiler: str | None = None

    def place(self, thing: Any) -> Any:
        if self.device == "jax":
            importlib.import_module("torchax").enable_globally()
        elif self.device == "xla":
            importlib.import_module("torch_xla")
        return thing.to(self.device)

    def compile(self, model: nn.Module) -> Any:
        if self.device == "jax":
            return importlib.import_module("torchax").compile(model)
        return (
            torch.compile(model, backend=self.compiler, dynamic=False) if self.compiler else model
        )

    def end_step(self) -> None:
        if self.device == "xla":
            importlib.import_module("torch_xla").sync()


SYSTEMS = {
    "eager": System("cpu"),
    "inductor": System("cpu", "inductor"),
    "xla": System("xla"),
    "torchax": System("jax"),
    "tpu": System("tpu"),
    "tpu-compile": System("tpu", "tpu"),
    "tpu-plain": System("tpu"),
    "cuda": System("cuda"),
}


@dataclasses.dataclass
class Workload:
    step: Callable[[], Tensor]
    # Times are given for each of this many tokens or ops.
    units: int = 1
    # What a unit must move to and from memory, however it is computed.
    least_bytes: int = 0


def weight_bytes(model: nn.Module) -> int:
    return sum(x.numel() * x.element_size() for x in model.parameters())


def tokens(*shape: int) -> Tensor:
    return torch.randint(0, 1000, shape)


def generate(system: System, dtype: torch.dtype, batch: int, experts: bool = False) -> Workload:
    import transformers as hf

    prompts = [PROMPT] * batch
    inputs = hf.AutoTokenizer.from_pretrained(SMOL)(prompts, return_tensors="pt")
    model: Any
    if experts:
        config = hf.Qwen3MoeConfig(
            vocab_size=8192,
            hidden_size=512,
            num_hidden_layers=8,
            num_attention_heads=8,
            num_key_value_heads=2,
            num_experts=32,
            num_experts_per_tok=4,
            moe_intermediate_size=256,
            pad_token_id=0,
        )
        model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        inputs["input_ids"] = torch.randint(1, 8192, inputs["input_ids"].shape)
    else:
        model = hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)
    model, inputs = system.place(model), system.place(inputs)
    options: dict[str, Any] = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}
    if system.compiler:
        compiling: Any = hf.CompileConfig(backend=system.compiler, mode="default", dynamic=False)
        compiling._compile_all_devices = True
        options |= {"cache_implementation": "static", "compile_config": compiling}
    return Workload(lambda: model.generate(**inputs, **options), 32, weight_bytes(model))


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(*inputs, return_dict=False)[0]


class LanguageLoss(FirstOutput):
    def forward(self, *inputs: Tensor) -> Any:
        return self.model(inputs[0], labels=inputs[1]).loss


def infer(system: System, model: nn.Module, *inputs: Tensor) -> Workload:
    size = weight_bytes(model)
    forward = system.compile(system.place(FirstOutput(model).eval()))
    placed = [system.place(x) for x in inputs]
    return Workload(torch.no_grad()(lambda: forward(*placed)), least_bytes=size)


def train(system: System, model: nn.Module, *inputs: Tensor) -> Workload:
    model = system.place(model)
    forward, optimizer = system.compile(model), torch.optim.AdamW(model.parameters(), 1e-4)
    placed = [system.place(x) for x in inputs]

    def step() -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = forward(*placed)
        loss.backward()
        optimizer.step()
        system.end_step()
        return loss.detach()

    # The weights, their gradients and both of Adam's moments are each read and written.
    return Workload(step, least_bytes=8 * weight_bytes(model))


def bert(system: System) -> Workload:
    from transformers import AutoModel

    return infer(system, AutoModel.from_pretrained("google-bert/bert-base-uncased"), tokens(8, 128))


def resnet(system: System) -> Workload:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return infer(system, model, torch.randn(8, 3, 224, 224))


def unet(system: System) -> Workload:
    from diffusers.models.unets.unet_2d import UNet2DModel

    model = UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    return infer(system, model, torch.randn(2, 3, 32, 32), tokens(2))


def gpt_config() -> Any:
    from transformers import GPT2Config

    return GPT2Config(
        vocab_size=1000, n_positions=128, n_embd=192, n_layer=6, n_head=6, use_cache=False
    )


def gpt(system: System) -> Workload:
    from transformers import GPT2LMHeadModel

    model = LanguageLoss(GPT2LMHeadModel(gpt_config()))
    return train(system, model, tokens(16, 128), tokens(16, 128))


class Dlrm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(20000, 32, mode="sum") for _ in range(26))
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, 32), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(27 * 27, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, dense: Tensor, sparse: Tensor, clicked: Tensor) -> Tensor:
        bags = (table(rows) for table, rows in zip(self.tables, sparse, strict=True))
        features = torch.stack([self.bottom(dense), *bags], 1)
        logits = self.top((features @ features.mT).flatten(1))
        return F.binary_cross_entropy_with_logits(logits, clicked)


def dlrm(system: System) -> Workload:
    model = Dlrm()
    dense, sparse = torch.randn(512, 13), torch.randint(0, 20000, (26, 512, 4))
    return train(system, model, dense, sparse, torch.rand(512, 1))


def small_ops(system: System, count: int = 1000) -> Workload:
    ones = system.place(torch.ones(8, 8))

    def step() -> Tensor:
        x: Tensor = ones
        for _ in range(count // 2):
            x = (x * 0.5).add_(ones)
        return x

    return Workload(step, count)


WORKLOADS: dict[str, Callable[[System], Workload]] = {
    "generate-f32": functools.partial(generate, dtype=torch.float32, batch=1),
    "generate-bf16": functools.partial(generate, dtype=torch.bfloat16, batch=1),
    "generate-bf16-b16": functools.partial(generate, dtype=torch.bfloat16, batch=16),
    "generate-moe-b64": functools.partial(generate, dtype=torch.bfloat16, batch=64, experts=True),
    "bert": bert,
    "resnet50": resnet,
    "unet": unet,
    "gpt-train": gpt,
    "dlrm-train": dlrm,
    "small-ops": small_ops,
}
