"""The time of a token and of a prompt for quantised Llamas, and SmolLM2's perplexity.

The Llama has 1.1B random parameters, and every linear layer is quantised. Each scheme is timed in
turn, several times over, and its best time counts. llama.cpp joins if it is on the PATH.
"""

import argparse
import copy
import json
import pathlib
import pydoc_data.topics
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

import llama_cpp
import torch
import transformers
from torchao import quantization

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS = 256, 24
CONFIG = transformers.LlamaConfig(
    vocab_size=32000,
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=22,
    num_attention_heads=32,
    num_key_value_heads=4,
)


def by_torchao(config: Any) -> Callable[[Any], None]:
    def quantize(model: Any) -> None:
        quantization.quantize_(model.to("tpu"), config)

    return quantize


def to_nf4(model: Any) -> None:
    from bitsandbytes.nn.modules import Linear4bit, Params4bit

    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            with torch.device("meta"):
                packed: Any = Linear4bit(layer.in_features, layer.out_features, False)
            packed.weight = Params4bit(
                layer.weight.data, compress_statistics=False, quant_type="nf4"
            )
            model.set_submodule(name, packed.to("tpu"))


SCHEMES: dict[str, Callable[[Any], None]] = {
    "bfloat16": lambda _: None,
    "int8": by_torchao(quantization.Int8WeightOnlyConfig()),
    "int4": by_torchao(quantization.Int4WeightOnlyConfig()),
    "float8": by_torchao(quantization.Float8WeightOnlyConfig()),
    "nf4": to_nf4,
}


def random_llama() -> Any:
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    model.to_empty(device="cpu").eval()
    noise = torch.randn(max(x.numel() for x in model.parameters())) / 50
    for x in (*model.parameters(), *model.buffers()):
        x.data.copy_(noise[: x.numel()].view(x.shape) if x.dim() == 2 else x.new_ones(()))
    return model


def seconds(model: Any, prompt: int, count: int) -> float:
    tokens, start = torch.arange(prompt)[None].to("tpu"), time.perf_counter()
    model.generate(tokens, max_new_tokens=count, min_new_tokens=count, do_sample=False).cpu()
    return time.perf_counter() - start


def time_llama_cpp(model: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        llama_cpp.write(model, plain := pathlib.Path(folder, "BF16"))
        for kind in ("BF16", "Q8_0", "Q4_0"):
            file = plain.with_name(kind)
            if file != plain:
                subprocess.run(
                    ["llama-quantize", "--pure", plain, file, kind], check=True, capture_output=True
                )
            options = f"-p {PROMPT} -n {TOKENS} -r 3 -t {torch.get_num_threads()} -o json".split()
            runs = json.loads(subprocess.check_output(["llama-bench", "-m", file, *options]))
            prompt, tokens = (min(run["samples_ns"]) / 1e6 for run in runs)
            print(f"| llama.cpp {kind} | {tokens / TOKENS:.1f} | | {prompt:.0f} | |", flush=True)


def compare_times(names: list[str], rounds: int) -> None:
    plain, models = random_llama(), {}
    for name in names:
        SCHEMES[name](model := copy.deepcopy(plain))
        models[name] = model.to("tpu")
        torch.accelerator.synchronize()
    runs = [(16, 8), (16, 8 + TOKENS), (PROMPT, 1)]
    best = {name: [float("inf")] * len(runs) for name in names}
    for _ in range(1 + rounds):
        for name, model in models.items():
            best[name] = [
                min(x, seconds(model, *run)) for x, run in zip(best[name], runs, strict=True)
            ]
    times = {
        name: ((long - short) / TOKENS, prompt) for name, (short, long, prompt) in best.items()
    }
    print(f"| Weights | A token, ms | Ratio | A prompt of {PROMPT}, ms | Ratio |")
    print("|---" * 5 + "|")
    for name, (token, prompt) in times.items():
        ratios = token / times[names[0]][0], prompt / times[names[0]][1]
        cells = f"{token * 1e3:.1f} | {ratios[0]:.2f} | {prompt * 1e3:.0f} | {ratios[1]:.2f}"
        print(f"| {name} | {cells} |", flush=True)
    if shutil.which("llama-bench"):
        time_llama_cpp(plain)


def compare_perplexities() -> None:
    """Of Python's manual. Rounded activations amplify any difference, so a short text is noisy."""
    text = "".join(x for _, x in sorted(pydoc_data.topics.topics.items()))
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt").input_ids
    tokens = tokens[0, :4096].view(8, 512)
    bnb, ao = transformers.BitsAndBytesConfig, transformers.TorchAoConfig
    configs = {
        "torchao int8": ao(quantization.Int8WeightOnlyConfig()),
        "torchao int8 dynamic": ao(quantization.Int8DynamicActivationInt8WeightConfig()),
        "torchao float8": ao(quantization.Float8WeightOnlyConfig()),
        "bitsandbytes NF4": bnb(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        "bitsandbytes int8": bnb(load_in_8bit=True),
    }
    print('| Weights | Perplexity on "tpu" | On the CPU |\n|---|---|---|')
    for name, config in configs.items():
        results = []
        for device in ("tpu", "cpu"):
            model = transformers.AutoModelForCausalLM.from_pretrained(
                SMOL, device_map=device, quantization_config=config, dtype=torch.float32
            )
            results.append(model(tokens.to(device), labels=tokens.to(device)).loss.exp().item())
        print(f"| {name} | {results[0]:.3f} | {results[1]:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["times", "perplexities"])
    given = parser.parse_args()
    with torch.no_grad():
        if given.only != "perplexities":
            compare_times(given.schemes, given.rounds)
        if given.only != "times":
            compare_perplexities()


if __name__ == "__main__":
    main()
