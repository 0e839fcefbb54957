"""Trains a deep learning recommendation model (Naumov et al., 2019) on made-up clicks.

Whether a visitor clicks depends on their numbers and on hidden effects of their categories. The
area under the ROC curve rises from 0.5, which is guessing, as the model finds them.
"""

import common
import torch
from torch import nn
from tqdm import tqdm, trange

NUMBERS, FIELDS, CATEGORIES, WIDTH = 13, 8, 100, 16


class DLRM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(CATEGORIES, WIDTH) for _ in range(FIELDS))
        for table in self.tables.parameters():
            nn.init.normal_(table, std=0.05)
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        self.pairs = nn.Buffer(torch.triu_indices(FIELDS + 1, FIELDS + 1, offset=1))
        self.top = nn.Sequential(
            nn.Linear(WIDTH + self.pairs.shape[1], 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, numbers: torch.Tensor, categories: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(numbers)
        embedded = [table(categories[:, field]) for field, table in enumerate(self.tables)]
        vectors = torch.stack([dense, *embedded], dim=1)
        interactions = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: torch.Tensor = self.top(torch.cat([dense, interactions], dim=1))
        return logits[:, 0]


def visits(count: int, effects: torch.Tensor, device: str) -> list[torch.Tensor]:
    numbers, categories = torch.randn(count, NUMBERS), torch.randint(CATEGORIES, (count, FIELDS))
    odds = numbers[:, 0] * numbers[:, 1] + effects.gather(0, categories).sum(1)
    return [x.to(device) for x in (numbers, categories, torch.bernoulli(odds.sigmoid()))]


def area_under_curve(scores: torch.Tensor, clicks: torch.Tensor) -> float:
    """The share of pairs of a click and a miss in which the click scores higher."""
    clicks = clicks[scores.argsort()]
    misses_below = (1 - clicks).cumsum(0)
    return float((clicks * misses_below).sum() / (clicks.sum() * misses_below[-1]))


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--steps", type=common.positive, default=300)
    parser.add_argument("--batch", type=common.positive, default=512)
    options = parser.parse_args()

    torch.manual_seed(0)
    effects = torch.randn(CATEGORIES, FIELDS)
    *held_out, held_out_clicks = visits(4096, effects, options.device)
    model = DLRM().to(options.device)
    if options.compile:
        model.compile()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    @torch.no_grad()
    def report(step: int) -> None:
        tqdm.write(f"step {step}: AUC {area_under_curve(model(*held_out), held_out_clicks):.3f}")

    report(0)
    for step in trange(1, options.steps + 1):
        *features, clicks = visits(options.batch, effects, options.device)
        nn.functional.binary_cross_entropy_with_logits(model(*features), clicks).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0 or step == options.steps:
            report(step)


if __name__ == "__main__":
    main()
