"""Chats with a Llama model. An empty line ends the chat.

    python examples/llama.py
    torchrun --nproc-per-node 3 examples/llama.py

Under torchrun each rank holds a share of every layer. Their number must divide the model's
key-value heads, of which the default model has three. That suits the CPU platform. A TPU slice has
a power of two chips, so there give another `--model`, such as TinyLlama/TinyLlama-1.1B-Chat-v1.0.
"""

import contextlib

import common
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig


def listen(rank: int) -> str:
    """Rank 0 reads a line, and all ranks get it."""
    message = [""]
    if rank == 0:
        with contextlib.suppress(EOFError):
            message = [input("> ").strip()]
    if dist.is_initialized():
        dist.broadcast_object_list(message)
    return message[0]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=common.positive, default=128, help="at most, per answer")
    options = parser.parse_args()

    rank, ranks = common.join_job(options.device)
    placement = (
        {"distributed_config": DistributedConfig(tp_size=ranks)}
        if ranks > 1
        else {"device_map": options.device}
    )
    model = AutoModelForCausalLM.from_pretrained(options.model, **placement)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    torch.manual_seed(0)  # The ranks must sample the same tokens.

    chat = []
    while message := listen(rank):
        chat.append({"role": "user", "content": message})
        answer = common.answer(model, tokenizer, chat, options, quiet=rank > 0)
        chat.append({"role": "assistant", "content": answer})
        if rank == 0:
            print(answer)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
