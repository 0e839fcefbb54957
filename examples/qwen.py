"""Answers a question with a Qwen model, dense or a mixture of experts.

    python examples/qwen.py "Why is the sky blue?"
    python examples/qwen.py --model Qwen/Qwen3-30B-A3B

The second needs 57 GiB, and is spread over the chips of the host.
"""

import common
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B")
    parser.add_argument("--tokens", type=common.positive, default=128, help="at most")
    options = parser.parse_args()

    placement = "auto" if options.device == "tpu" else options.device
    model = AutoModelForCausalLM.from_pretrained(options.model, device_map=placement)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    print(f"{type(model).__name__} with {model.num_parameters():,} parameters on {model.device}")
    print(common.answer(model, tokenizer, [{"role": "user", "content": options.question}], options))


if __name__ == "__main__":
    main()
