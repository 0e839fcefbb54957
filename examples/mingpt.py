"""Trains a minimal GPT on the characters of a text file, and then writes in its manner.

python examples/mingpt.py book.txt
"""

import argparse
import pathlib

import chardet
import common
import torch
from torch import nn
from torch.nn import functional as F
from tqdm import trange

CONTEXT, WIDTH, HEADS = 64, 128, 4
# Given a free choice, chardet takes UTF-8 with one damaged byte for some other code page.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        y: torch.Tensor = x + self.mlp(x)
        return y


class GPT(nn.Module):
    def __init__(self, symbols: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(symbols, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        blocks = [Block() for _ in range(layers)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, symbols))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.body(self.embed(tokens) + self.positions[: tokens.shape[1]])
        return logits


def text_file(path: str) -> str:
    try:
        data = pathlib.Path(path).expanduser().read_bytes()
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    found = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=ENCODINGS, no_match_encoding="utf-8"
    )
    # It names none for text with many control characters, such as a coloured log.
    text = data.decode(found["encoding"] or "utf-8", errors="replace")
    if "\0" in text:
        raise argparse.ArgumentTypeError(
            f"expected plain text, but {path} is not; save it as UTF-8"
        )
    if len(text := "\n".join(text.splitlines())) <= CONTEXT:
        raise argparse.ArgumentTypeError(f"expected over {CONTEXT} characters, but got {len(text)}")
    return text


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("text", type=text_file, metavar="FILE")
    parser.add_argument("--steps", type=common.positive, default=1000)
    parser.add_argument("--layers", type=common.positive, default=4)
    parser.add_argument("--characters", type=common.positive, default=300, help="to write")
    options = parser.parse_args()

    torch.manual_seed(0)
    numbers = {symbol: number for number, symbol in enumerate(sorted(set(options.text)))}
    data = torch.tensor([numbers[symbol] for symbol in options.text])
    windows = data.unfold(0, CONTEXT + 1, 1)
    model = GPT(len(numbers), options.layers).to(options.device)
    predict = torch.compile(model) if options.compile else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    for step in (bar := trange(options.steps)):
        batch = windows[torch.randint(len(windows), (32,))].to(options.device)
        loss = F.cross_entropy(predict(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            bar.set_postfix(loss=loss.item())

    written = data[:1].tolist()
    with torch.no_grad():
        for _ in trange(options.characters, leave=False):
            logits = model(torch.tensor([written[-CONTEXT:]], device=options.device))[0, -1]
            written.append(int(torch.multinomial((logits / 0.7).softmax(0), 1)))
    symbols = list(numbers)
    print("".join(symbols[number] for number in written))


if __name__ == "__main__":
    main()
