"""Small synthetic data sets with object masks, and a network that detects their colours."""

import numpy as np
import torch
from PIL import Image
from torch import nn

import dissonance as dn

SIDE = 48
COLOURS = {"red box": (255, 0, 0), "green box": (0, 255, 0), "blue box": (0, 0, 255)}
DETECTORS = {"red box": 2, "green box": 5}
"""The maps of `load_colour_model` that respond to a colour. None responds to blue."""


def draw_boxes(rng):
    """Grey noise with a box of each colour in its own random quadrant; and the boxes' index mask."""
    image = rng.integers(90, 140, (SIDE, SIDE, 3), dtype=np.uint8)
    labels = np.zeros((SIDE, SIDE), np.uint8)
    for index, (colour, quadrant) in enumerate(zip(COLOURS.values(), rng.permutation(4), strict=False), 1):
        top, left = np.array(divmod(quadrant, 2)) * SIDE // 2 + rng.integers(1, 7, 2)
        image[top : top + 16, left : left + 16], labels[top : top + 16, left : left + 16] = colour, index
    return image, labels


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_synthetic_dataset(root, scenes=("",), per_scene=8, shuffled=False, seed=0):
    """A directory of index masks. With `shuffled`, each image has the next one's mask."""
    rng = np.random.default_rng(seed)
    names = [
        f"{scene}/{scene.replace('/', '-')}{i}.png".lstrip("/") for scene in scenes for i in range(per_scene)
    ]
    pairs = [draw_boxes(rng) for _ in names]
    for i, name in enumerate(names):
        save_image(root / "images" / name, pairs[i][0])
        save_image(root / "masks" / name, pairs[(i + shuffled) % len(pairs)][1])
    rows = [f"{index},{name}" for index, name in enumerate(COLOURS, 1)]
    (root / "names.csv").write_text("\n".join(["index,name", *rows]))
    return root


def create_colour_network(activation=nn.ReLU, outputs=3):
    """Its layer "1" has eight maps: the two of `DETECTORS`, and six that are active everywhere."""
    torch.manual_seed(0)
    convolution = nn.Conv2d(3, 8, 1)
    with torch.no_grad():
        convolution.weight.normal_(0, 0.01)
        convolution.bias.fill_(1)
        for name, map_index in DETECTORS.items():
            convolution.weight[map_index, :, 0, 0] = torch.tensor(COLOURS[name]) / 255 * 2 - 1
            convolution.bias[map_index] = -0.5
    return nn.Sequential(
        convolution, activation(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, outputs)
    )


def load_colour_model(activation=nn.ReLU, outputs=3, **options):
    network = create_colour_network(activation, outputs)
    return dn.load_model(network, input_size=SIDE, mean=0, std=1, device="cpu", **options)
