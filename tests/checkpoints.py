"""Synthetic data for model choice: each image has a class-coloured box and a corner mark as a shortcut."""

from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn

CLASSES = ["healthy", "rust", "scab"]
SIDE, MARK = 48, 12


class RegionColourNetwork(nn.Module):
    """Each logit is one channel's mean: in the top left corner if `corner`, otherwise outside it."""

    def __init__(self, corner):
        super().__init__()
        corner_mask = torch.zeros(SIDE, SIDE)
        corner_mask[:MARK, :MARK] = 1
        self.register_buffer("mask", corner_mask if corner else 1 - corner_mask)

    def forward(self, batch):
        return (batch * self.mask).mean(dim=(2, 3))


def create_image(class_index, rng):
    """A box of the class's colour on grey noise, with a corner mark of that colour; and the box's edges."""
    image = rng.integers(100, 140, (SIDE, SIDE, 1), dtype=np.uint8).repeat(3, axis=2)
    left, top = rng.integers(MARK + 2, SIDE - 18, 2).tolist()
    image[top : top + 18, left : left + 18] = image[:MARK, :MARK] = 40 + 180 * np.eye(3)[class_index]
    return image, (left, top, left + 18, top + 18)


def save_validation_set(directory, per_class=4):
    """`val/` in class directories, with the objects both as `masks/` and as `boxes.csv`."""
    rng, boxes = np.random.default_rng(0), ["image,left,top,right,bottom"]
    for class_index, name in enumerate(CLASSES):
        for i in range(per_class):
            image, box = create_image(class_index, rng)
            mask = Image.new("L", (SIDE, SIDE))
            mask.paste(1 + class_index, box)
            for kind, content in (("val", Image.fromarray(image)), ("masks", mask)):
                Path(directory, kind, name).mkdir(parents=True, exist_ok=True)
                content.save(Path(directory, kind, name, f"{i}.png"))
            boxes.append(",".join([f"{name}/{i}.png", *map(str, box)]))
    Path(directory, "boxes.csv").write_text("\n".join(boxes) + "\n", encoding="utf-8")


def save_runs(directory):
    """`runs/a/best.pt` and `runs/b/best.pt`: untrained ResNet-18s of three classes, for the manual."""
    for seed, run in enumerate("ab"):
        torch.manual_seed(seed)
        Path(directory, "runs", run).mkdir(parents=True, exist_ok=True)
        torch.save(
            timm.create_model("resnet18", num_classes=3).state_dict(), Path(directory, "runs", run, "best.pt")
        )
