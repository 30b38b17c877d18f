"""Detect objects in two pictures of different sizes, with DETR's position encoding in one line.

Run: python examples/detr.py [boxes.png]
"""

import sys

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from skimage import data
from torch import Tensor, nn
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

import fastpe

MODEL = "facebook/detr-resnet-50"
PICTURES = (data.chelsea(), data.coffee())
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Positions(nn.Module):
    def __init__(self, uses_mask: bool = True) -> None:
        super().__init__()
        self.uses_mask = uses_mask

    def forward(self, mask: Tensor, **_: object) -> Tensor:
        mask = mask if self.uses_mask else torch.ones_like(mask)
        pe = fastpe.encode(fastpe.padded_coordinates(mask), 256, fastpe.Grid((None, None)))
        return pe.movedim(-1, 1)


def load() -> DetrForObjectDetection:
    """With transformers' own ResNet under the checkpoint's names, so that timm is not needed."""
    parts = {"conv1": "layer.0.convolution", "bn1": "layer.0.normalization"}
    parts |= {"conv2": "layer.1.convolution", "bn2": "layer.1.normalization"}
    parts |= {"conv3": "layer.2.convolution", "bn3": "layer.2.normalization"}
    parts |= {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    names = {
        rf"model\.layer{stage + 1}\.(\d+)\.{old}": rf"model.encoder.stages.{stage}.layers.\1.{new}"
        for stage in range(4)
        for old, new in parts.items()
    }
    names[r"model\.conv1"] = "model.embedder.embedder.convolution"
    names[r"model\.bn1"] = "model.embedder.embedder.normalization"
    config = DetrConfig.from_pretrained(MODEL)
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    return DetrForObjectDetection.from_pretrained(MODEL, config=config, key_mapping=names)


def padded_batch() -> tuple[Tensor, Tensor]:
    height, width = (max(each.shape[axis] for each in PICTURES) for axis in (0, 1))
    pixels, mask = torch.zeros(2, height, width, 3), torch.zeros(2, height, width, dtype=torch.long)
    for k, picture in enumerate(PICTURES):
        inside = k, slice(picture.shape[0]), slice(picture.shape[1])
        pixels[inside], mask[inside] = (torch.from_numpy(picture) / 255 - MEAN) / DEVIATION, 1
    return pixels.movedim(-1, 1), mask


def draw(output: object, labels: dict[int, str], path: str) -> list[list[str]]:
    figure, found = Figure((8, 2.8), layout="constrained"), []
    scores, classes = output.logits.softmax(-1)[..., :-1].max(-1)
    for k, (axes, picture) in enumerate(zip(figure.subplots(1, 2), PICTURES, strict=True)):
        axes.imshow(picture)
        axes.set_axis_off()
        sure = scores[k] > 0.9
        found.append([labels[each] for each in classes[k, sure].tolist()])
        boxes = output.pred_boxes[k, sure] * torch.tensor(picture.shape[1::-1] * 2)
        for name, (x, y, width, height) in zip(found[-1], boxes.tolist(), strict=True):
            corner = x - width / 2, y - height / 2
            axes.add_patch(Rectangle(corner, width, height, fill=False, color="cyan"))
            axes.text(*corner, name, va="top", backgroundcolor="cyan", fontsize=8)
    figure.savefig(path, dpi=90)
    return found


@torch.no_grad()
def main(path: str = "boxes.png") -> tuple[dict[str, float], list[list[str]]]:
    """The largest difference from the model's own boxes, in shares of a side, and what is found."""
    model, batch, differences = load(), padded_batch(), {}
    expected = model(*batch).pred_boxes
    for name, uses_mask in (("padding counted", False), ("fastpe", True)):
        model.model.position_embedding = Positions(uses_mask)
        output = model(*batch)
        differences[name] = (output.pred_boxes - expected).abs().max().item()
    found = draw(output, model.config.id2label, path)
    print(differences, found)
    return differences, found


if __name__ == "__main__":
    main(*sys.argv[1:])
