"""What the examples share: flags, files, joining a job, and answering in a chat."""

import argparse
import io
import os
import pathlib
import sys
from typing import Any

import torch
import torch.distributed as dist
from PIL import Image, ImageOps
from tqdm import tqdm


def parser(description: str | None) -> argparse.ArgumentParser:
    # A model may write any character, whatever the terminal's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--device", type=device, default="tpu", help="tpu (the default), cpu or cuda"
    )
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    return parser


def device(text: str) -> str:
    try:
        return str(torch.device(text.strip().lower()))
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"expected tpu, cpu or cuda, but got {text}") from None


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, but got {text}")
    return number


def picture(path: str) -> Image.Image:
    """Upright and in colour, however it was saved."""
    try:
        saved = ImageOps.exif_transpose(Image.open(os.path.expanduser(path))).convert("RGBA")
    except (OSError, Image.DecompressionBombError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    result = Image.new("RGB", saved.size, "white")
    result.paste(saved, mask=saved)
    result.info["path"] = path
    return result


def new_folder(text: str | pathlib.Path) -> pathlib.Path:
    folder = pathlib.Path(text).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return folder


def new_file(text: str) -> pathlib.Path:
    if (file := pathlib.Path(text).expanduser()).is_dir():
        raise argparse.ArgumentTypeError(f"expected a file, but {text} is a folder")
    return new_folder(file.parent) / file.name


def shapes(count: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Draws coloured diamonds, discs and squares, from -1 to 1, and gives their labels too."""
    labels = torch.randint(3, (count,))
    axis = torch.linspace(-1, 1, size)
    offsets = torch.cartesian_prod(axis, axis) - (torch.rand(count, 1, 2) - 0.5) / 2
    norms = torch.stack([offsets.norm(p, dim=2) for p in (1, 2, torch.inf)])
    inside = norms[labels, torch.arange(count)] < 0.5 + torch.rand(count, 1) / 4
    return torch.where(inside.view(count, 1, size, size), torch.rand(count, 3, 1, 1), -1), labels


def join_job(device: str) -> tuple[int, int]:
    """Gives this process's rank and the number of ranks: 0 and 1 without torchrun."""
    if "RANK" not in os.environ:
        return 0, 1
    dist.init_process_group(dist.get_default_backend_for_device(device))
    if device != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    return dist.get_rank(), dist.get_world_size()


class _Progress:
    """A streamer for `generate`, which passes it the prompt and then each token."""

    def __init__(self, tokens: int, quiet: bool) -> None:
        self._bar = tqdm(total=tokens, initial=-1, unit="token", leave=False, disable=quiet)

    def put(self, _: torch.Tensor) -> None:
        self._bar.update()

    def end(self) -> None:
        self._bar.close()


def answer(
    model: Any, tokenizer: Any, chat: list[dict[str, str]], options: Any, quiet: bool = False
) -> str:
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    ).to(options.device)
    tokens = model.generate(
        **inputs,
        max_new_tokens=options.tokens,
        streamer=_Progress(options.tokens, quiet),
        # With a static cache, Transformers compiles the decoding step, on any device but the CPU.
        cache_implementation="static" if options.compile else None,
    )
    return str(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
