"""Small seeded networks and synthetic images."""

import copy

import numpy as np
import torch
from PIL import Image
from torch import nn

IMAGENET_NORMALIZATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def create_convnet(classes=3, seed=0):
    """Global average pooling and a linear head, like a ResNet's."""
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(3, 8, 5, 2, 2),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 16, 5, 2, 2),
        nn.ReLU(),
        nn.Conv2d(16, 16, 5, 2, 2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, classes),
    )


class ColourNetwork(nn.Module):
    """Each logit is the mean of one colour channel."""

    def forward(self, batch):
        return batch.relu().mean(dim=(2, 3))


def compute_reference_logits(module, image, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    """Compute the logits of `image` in plain PyTorch."""
    batch = torch.tensor((image / 255 - mean) / std, dtype=torch.float32).permute(2, 0, 1)[None]
    return copy.deepcopy(module).eval()(batch).detach().numpy()


def create_photo(seed=0, size=(32, 32)):
    pixels = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BICUBIC))


def save_photos(directory, names, size=(40, 56)):
    """A photo at each path, tinted if its name has a colour in it."""
    for seed, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        tint = np.array([120 * (colour in name) for colour in ("red", "green", "blue")], np.uint8)
        Image.fromarray(create_photo(seed, size) // 2 + tint).save(directory / name)
    return directory
