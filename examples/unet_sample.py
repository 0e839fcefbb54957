"""Draws pictures with a diffusion model, and saves them side by side as a PNG.

The default model was trained on CIFAR-10. `--model` also takes what unet_train.py saves.
"""

import common
import torch
from diffusers import DDIMPipeline
from diffusers.utils import make_image_grid


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--count", type=common.positive, default=4)
    parser.add_argument("--steps", type=common.positive, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=common.new_file, default="samples.png")
    options = parser.parse_args()

    pipe = DDIMPipeline.from_pretrained(options.model).to(options.device)
    if options.compile:
        pipe.unet.compile()
    # Noise from the CPU gives the same pictures on every device.
    noise = torch.Generator().manual_seed(options.seed)
    pictures = pipe(options.count, generator=noise, num_inference_steps=options.steps).images
    make_image_grid(pictures, rows=1, cols=options.count).save(options.out, "PNG")
    print(f"saved {options.out}")


if __name__ == "__main__":
    main()
