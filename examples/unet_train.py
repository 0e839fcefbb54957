"""Trains a small diffusion model on drawn shapes.

python examples/unet_train.py --out shapes
python examples/unet_sample.py --model shapes
"""

import common
import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from tqdm import tqdm, trange

SIZE = 16


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--steps", type=common.positive, default=1000)
    parser.add_argument("--batch", type=common.positive, default=32)
    parser.add_argument("--out", type=common.new_folder, default="shapes", help="for the model")
    options = parser.parse_args()

    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=SIZE,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    ).to(options.device)
    if options.compile:
        unet.compile()
    scheduler = DDIMScheduler(prediction_type="sample")
    optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)

    for step in trange(options.steps):
        pictures = common.shapes(options.batch, SIZE)[0].to(options.device)
        times = torch.randint(len(scheduler), (options.batch,), device=options.device)
        noisy = scheduler.add_noise(pictures, torch.randn_like(pictures), times)
        loss = torch.nn.functional.mse_loss(unet(noisy, times).sample, pictures)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0 or step == options.steps - 1:
            tqdm.write(f"step {step}: loss {loss.item():.3f}")
    DDIMPipeline(unet, scheduler).save_pretrained(options.out)


if __name__ == "__main__":
    main()
