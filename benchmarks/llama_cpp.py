"""Writes a Llama of Transformers as a file of llama.cpp, which is a peer in several benchmarks.

As a script, it times a token of the workloads `generate-f32` and `generate-bf16` on both sides.
"""

import json
import pathlib
import subprocess
import tempfile
import timeit
from typing import Any

import gguf
import torch
import transformers
from workloads import SMOL, SYSTEMS, generate


def _add_vocabulary(writer: Any, folder: str | None, size: int) -> None:
    if folder is None:
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(size)
        return
    numbers = json.loads(pathlib.Path(folder, "tokenizer.json").read_bytes())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(numbers, key=numbers.get))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def write(model: Any, path: pathlib.Path, tokenizer_folder: str | None = None) -> None:
    """In the model's dtype, float32 or bfloat16. A tokenizer has to be that of SmolLM."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_vocabulary(writer, tokenizer_folder, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight, theirs = parameter.detach(), names.get_name(name, try_suffixes=[".weight"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring features, and Transformers those half a head apart.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        if weight.dim() == 1 or weight.dtype == torch.float32:
            writer.add_tensor(theirs, weight.float().numpy())
        else:
            kind = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(theirs, weight.view(torch.uint8).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def token_milliseconds(file: pathlib.Path, tokens: int) -> float:
    """The best of five runs, with no prompt."""
    options = f"-p 0 -n {tokens} -r 5 -t {torch.get_num_threads()} -o json".split()
    (run,) = json.loads(subprocess.check_output(["llama-bench", "-m", file, *options]))
    return float(min(run["samples_ns"]) / 1e6 / tokens)


def compare(dtype: torch.dtype) -> None:
    workload = generate(SYSTEMS["tpu"], dtype, batch=1)
    ours = min(timeit.repeat(lambda: workload.step().cpu(), number=1, repeat=7)) / workload.units
    with tempfile.TemporaryDirectory() as folder:
        file = pathlib.Path(folder, "model")
        write(transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype), file)
        theirs = token_milliseconds(file, workload.units)
    print(f"| {dtype} | {ours * 1e3:.1f} | {theirs:.1f} |", flush=True)


if __name__ == "__main__":
    print("| A token, ms | tpu | llama.cpp |\n|---|---|---|")
    for each in (torch.float32, torch.bfloat16):
        compare(each)
