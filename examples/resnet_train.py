"""Trains a small ResNet to tell drawn shapes apart, on one device or with data parallelism.

python examples/resnet_train.py
torchrun --nproc-per-node 2 examples/resnet_train.py
"""

import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange
from transformers import ResNetConfig, ResNetForImageClassification


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--steps", type=common.positive, default=200)
    parser.add_argument("--batch", type=common.positive, default=32, help="on each rank")
    options = parser.parse_args()

    rank, ranks = common.join_job(options.device)
    torch.manual_seed(rank)
    config = ResNetConfig(
        layer_type="basic", embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1]
    )
    config.num_labels = 3
    model: torch.nn.Module = ResNetForImageClassification(config)
    model.to(options.device)
    if ranks > 1:
        model = DistributedDataParallel(model)
    if options.compile:
        model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for step in (bar := trange(options.steps, disable=rank > 0)):
        pictures, labels = (x.to(options.device) for x in common.shapes(options.batch, 32))
        loss = torch.nn.functional.cross_entropy(model(pictures).logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # A read waits for the device, so most steps do without one.
        if step % 10 == 0:
            bar.set_postfix(loss=loss.item())

    pictures, labels = (x.to(options.device) for x in common.shapes(256, 32))
    with torch.no_grad():
        accuracy = (model.eval()(pictures).logits.argmax(1) == labels).float().mean().item()
    if rank == 0:
        print(f"accuracy on new shapes: {accuracy:.2f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
