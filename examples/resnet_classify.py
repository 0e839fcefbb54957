"""Says what pictures show, with a ResNet-50 that was trained on ImageNet.

python examples/resnet_classify.py cat.jpg
"""

import common
import torch
from tqdm import tqdm
from transformers import AutoImageProcessor, AutoModelForImageClassification


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("pictures", nargs="+", type=common.picture)
    parser.add_argument("--model", default="microsoft/resnet-50")
    options = parser.parse_args()

    prepare = AutoImageProcessor.from_pretrained(options.model)
    model = AutoModelForImageClassification.from_pretrained(options.model).to(options.device)
    if options.compile:
        model.compile()

    for picture in tqdm(options.pictures, unit="picture", leave=False):
        with torch.no_grad():
            logits = model(**prepare(picture, return_tensors="pt").to(options.device)).logits
        best = logits[0].softmax(0).topk(3)
        tqdm.write(picture.info["path"])
        for chance, label in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            tqdm.write(f"  {chance:6.1%}  {model.config.id2label[label]}")


if __name__ == "__main__":
    main()
