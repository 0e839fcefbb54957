"""The steps that `torch-tpu plan` plans: decoding with, or training, a model of Transformers."""

import copy
import dataclasses
import json
import math
import os
import pathlib
import tempfile
from typing import Any

import torch
import transformers as hf
from transformers.distributed import DistributedConfig
from transformers.initialization import no_tie_weights

from torch_tpu import _C
from torch_tpu._planner import quantization, stand_ins
from torch_tpu._planner.planning import Job
from torch_tpu._planner.targets import Target


def _read_config(path: str) -> Any:
    file = pathlib.Path(path, "config.json") if os.path.isdir(path) else pathlib.Path(path)
    if not file.is_file():
        return hf.AutoConfig.from_pretrained(path, trust_remote_code=False)
    # Transformers reads plain UTF-8 alone, and editors also save UTF-16 and byte order marks.
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(json.dumps(json.loads(file.read_bytes())))
        try:
            return hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise ValueError(str(error).replace(folder, path)) from error


def load_config(name: str) -> Any:
    """Of the language model, if it is part of a larger one. No weights are fetched."""
    path = os.path.expanduser(name)
    if not os.path.exists(path) and (name.endswith(".json") or name.startswith((".", "/", "~"))):
        raise ValueError(f"there is no file or folder {name}")
    try:
        config = _read_config(path)
    except Exception as error:
        raise ValueError(f"cannot read the configuration of {name}: {error}") from error
    if type(text := config.get_text_config(decoder=True)) in hf.MODEL_FOR_CAUSAL_LM_MAPPING:
        text.dtype = text.dtype or config.dtype
        if hasattr(config, "quantization_config"):
            text.quantization_config = config.quantization_config
        return text
    if type(config) not in hf.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"{name} is a {config.model_type} model, and not a causal language model. "
            "torch.tpu.plan takes any module"
        )
    return config


@dataclasses.dataclass(frozen=True)
class Layout:
    """`group` chips share each sequence. The batch is divided among `copies` such groups."""

    group: int
    copies: int
    shards_dense: bool
    shards_experts: bool
    # Whether the groups shard the weights between them, or each hold them all.
    fsdp: bool

    @property
    def ranks(self) -> int:
        return self.group * (self.copies if self.fsdp else 1)

    def __str__(self) -> str:
        parts = [f"tensor parallel over {self.group}"] * self.shards_dense
        parts += [f"experts over {self.group}"] * self.shards_experts
        if self.copies > 1:
            parts.append(f"FSDP over {self.copies}" if self.fsdp else f"{self.copies} replicas")
        return ", ".join(parts) or "one chip"


@dataclasses.dataclass(frozen=True)
class Request:
    name: str
    config: Any
    dtype: torch.dtype
    batch: int
    sequence: int
    train: bool = False
    checkpointing: bool = False
    tensor: int | None = None
    experts: int | None = None
    fsdp: bool = False

    def _count(self, *names: str) -> int:
        """The greatest number that divides each of these sizes that the model has, or 0."""
        configs = [self.config, *(getattr(self.config, "per_layer_config", None) or [])]
        sizes = (vars(config).get(name) for config in configs for name in names)
        return math.gcd(*(size for size in sizes if isinstance(size, int)))

    def layout(self, target: Target) -> Layout:
        heads = self._count(
            "num_attention_heads", "num_key_value_heads", "num_global_key_value_heads"
        )
        heads = heads if self.config.base_model_tp_plan else 1
        experts = self._count("num_experts", "num_local_experts", "n_routed_experts")
        experts = experts if self.config.base_model_ep_plan else 0
        if self.tensor and self.experts and self.tensor not in (1, self.experts):
            raise ValueError("--tensor must be 1 or the same as --experts")
        fsdp = self.fsdp or self.train
        group = self.experts or self.tensor or (1 if fsdp else math.gcd(heads, target.devices))
        dense = group > 1 and (not self.experts or self.tensor == group)
        if target.devices % group:
            raise ValueError(f"{group} does not divide the {target.devices} chips of {target.name}")
        if dense and heads % group:
            raise ValueError(f"the heads of {self.name} allow a --tensor that divides {heads}")
        if self.experts and group > 1 and (not experts or experts % group):
            raise ValueError(
                f"{self.name} has {experts} experts to shard, which {group} does not divide"
            )
        sharded_experts = group > 1 and experts > 0 and experts % group == 0
        return Layout(group, target.devices // group, dense, sharded_experts, fsdp)

    def describe(self, target: Target) -> str:
        work = "a training step with AdamW" if self.train else "decoding one token"
        dtype = str(self.dtype).removeprefix("torch.")
        return (
            f"{self.name} in {dtype}: {work}, batch {self.batch}, {self.sequence} tokens; "
            f"{self.layout(target)}"
        )

    def _build_model(self, layout: Layout) -> Any:
        # In the order of from_pretrained, which ties weights once they are sharded.
        quantizer = quantization.find_quantizer(config := copy.deepcopy(self.config))
        if quantizer and self.train:
            raise ValueError(f"{self.name} is quantised, so its weights cannot be trained")
        with torch.device("meta"), no_tie_weights():
            model = hf.AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        if quantizer:
            quantizer.preprocess_model(model, dtype=self.dtype, device_map={"": "tpu"})
        model.train(self.train)
        if self.checkpointing:
            model.gradient_checkpointing_enable()
        if layout.ranks > 1:
            sharding = DistributedConfig(
                tp_size=layout.group,
                tp_plan={} if layout.group > 1 and not layout.shards_dense else None,
                ep_size=layout.group if layout.shards_experts else 1,
                # The other way, sizes depend on the routing, and so on the weights.
                ep_implementation="all_reduce" if layout.shards_experts else "auto",
                fsdp_size=layout.ranks // layout.group,
            )
            _, _, mesh = model.prepare_distribute_model(sharding)
            model = model.maybe_distribute_model(model, sharding, mesh)
        if quantizer:
            quantization.pack_weights(model, quantizer)
        model._apply(lambda x: x if x.device.type == "tpu" else torch.empty_like(x, device="tpu"))
        model.tie_weights()
        for tensor in stand_ins.plain_tensors((*model.parameters(), *model.buffers())):
            _C.make_unknown(tensor)
        return model

    def _prepare(self, layout: Layout) -> tuple[Any, ...]:
        model, batch = self._build_model(layout), math.ceil(self.batch / layout.copies)
        tokens = torch.ones(batch, self.sequence if self.train else 1, dtype=torch.long).to("tpu")
        if self.train:
            return model, torch.optim.AdamW(model.parameters()), tokens
        return model, hf.StaticCache(self.config, max_cache_len=self.sequence), tokens

    def job(self, target: Target) -> Job:
        layout = self.layout(target)
        step = _train if self.train else _decode
        return Job(step, (), lambda: self._prepare(layout), lambda _: layout.ranks, progress=True)


def _train(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> None:
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def _decode(model: Any, cache: Any, tokens: torch.Tensor) -> Any:
    return model(tokens, cache=cache, use_cache=True).logits.argmax(-1)
