"""Streams text from a language model on device "tpu"."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The future of AI is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, device_map="tpu")
    inputs = tokenizer(arguments.prompt, return_tensors="pt").to("tpu")

    # The first call compiles its programs, or loads them from the disk cache.
    model.generate(**inputs, max_new_tokens=64, streamer=TextStreamer(tokenizer))

    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=64, streamer=Silent(tokenizer)).cpu()
    seconds = time.perf_counter() - start

    tokens = output.shape[1] - inputs["input_ids"].shape[1]
    metrics = torch.tpu.metrics()
    print(f"\nplatform:     {torch.tpu.platform()}")
    print(f"speed:        {tokens / seconds:.1f} tokens/s once warm")
    print(f"compilations: {metrics['compilations']} ({metrics['compile_seconds']:.1f} s)")
    if metrics["programs_verified"]:
        print(f"verified:     {metrics['programs_verified']} compiled for a TPU as well")


class Silent(TextStreamer):
    """Reads each token as the first call did, so that the second runs the same programs."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        pass


if __name__ == "__main__":
    main()
