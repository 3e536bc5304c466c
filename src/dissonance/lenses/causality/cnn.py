"""The CNN of Kazama et al. (2019), and its training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from dissonance.models.devices import enforce_float32
from dissonance.progress import Progress

BATCH_SIZE = 128
HIDDEN_UNITS = 128

Augment = Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""A data augmentation of a batch of images and their classes."""


@dataclass(frozen=True)
class TrainingOptions:
    epochs: int | None
    paper: bool
    seed: int
    device: torch.device
    progress: Progress


class SmallCnn(nn.Module):
    """Two 4×4 convolutions of 32 maps, max pooling, 128 hidden units and an output for each class."""

    def __init__(self, class_count: int, *, dropout: bool = False) -> None:
        super().__init__()
        # ReLU and max pooling commute, and pooling first leaves a quarter of the work.
        self.body = nn.Sequential(
            nn.Conv2d(1, 32, 4),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 32, 4),
            nn.MaxPool2d(2),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Dropout(0.25 if dropout else 0),
            nn.Linear(32 * 11 * 11, HIDDEN_UNITS),
            nn.ReLU(),
        )
        self.head = nn.Sequential(nn.Dropout(0.5 if dropout else 0), nn.Linear(HIDDEN_UNITS, class_count))

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(batch))

    def move_to(self, device: torch.device) -> "SmallCnn":
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def prepare(self, images: np.ndarray) -> torch.Tensor:
        """Convert uint8 (n, 28, 28) to the network's input."""
        return torch.tensor(images[:, None].copy(), device=next(self.parameters()).device) / 255

    def compute_hidden(self, images: np.ndarray) -> np.ndarray:
        """Compute the hidden activations, shape (n, 128)."""
        return self._run(self.body, images)

    def compute_probabilities(self, images: np.ndarray) -> np.ndarray:
        return self._run(lambda batch: self(batch).softmax(1), images).astype(float)

    @torch.inference_mode()
    def _run(self, function: Callable[[torch.Tensor], torch.Tensor], images: np.ndarray) -> np.ndarray:
        batches = np.array_split(images, len(images) // BATCH_SIZE + 1)
        with enforce_float32():
            return np.concatenate([function(self.prepare(batch)).cpu().numpy() for batch in batches])


def train_cnn(
    images: np.ndarray,
    classes: np.ndarray,
    class_count: int,
    epochs: int,
    options: TrainingOptions,
    rng: np.random.Generator,
    stage: str,
    augment: Augment | None = None,
) -> SmallCnn:
    """Train a network on uint8 (n, 28, 28) `images`, preserving the global random state.

    With `options.paper`, as in the appendix: Adadelta, dropout and no augmentation. Otherwise Muon and AdamW,
    with dropout only if images are seen more than eight times each.
    """
    paper, device = options.paper, options.device
    batch_count = math.ceil(len(images) / BATCH_SIZE)
    steps = epochs * batch_count
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(int(rng.integers(2**63)))
        network = SmallCnn(class_count, dropout=paper or epochs > 8).move_to(device)
        optimisers = (
            [torch.optim.Adadelta(network.parameters(), rho=0.95)] if paper else _create_optimisers(network)
        )
        schedules = [
            torch.optim.lr_scheduler.LambdaLR(
                optimiser, lambda step: 1 if paper else _compute_rate_factor(step, steps)
            )
            for optimiser in optimisers
        ]
        for epoch in range(epochs):
            for batch_number, rows in enumerate(np.array_split(rng.permutation(len(images)), batch_count), 1):
                batch, targets = images[rows], classes[rows]
                if augment and not paper:
                    batch, targets = augment(batch, targets, rng)
                network.zero_grad()
                inputs, target_tensor = network.prepare(batch), torch.tensor(targets, device=device).long()
                # Half batches have smaller activations, which cause fewer page faults.
                for half_batch, truth in zip(inputs.chunk(2), target_tensor.chunk(2), strict=True):
                    loss = nn.functional.cross_entropy(network(half_batch), truth, reduction="sum") / len(
                        rows
                    )
                    loss.backward()
                for optimiser, schedule in zip(optimisers, schedules, strict=True):
                    optimiser.step()
                    schedule.step()
                options.progress(stage, epoch * batch_count + batch_number, steps)
    return network.eval().requires_grad_(False)


class _Muon(torch.optim.Optimizer):
    """Nesterov momentum with each step's singular values set to one (Jordan et al. 2024).

    PyTorch's own takes no convolutions, and works in bfloat16, which most CPUs only emulate.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 0.1)
            lookahead = weight.grad.lerp(momentum, 0.9).flatten(1)
            values, vectors = torch.linalg.eigh((lookahead @ lookahead.T).cpu().double())
            whiten = vectors * (values.clamp(min=0) + 1e-5 * values[-1] + 1e-20).rsqrt() @ vectors.T
            update = (whiten.float().to(lookahead.device) @ lookahead).view(weight.shape)
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def _create_optimisers(network: SmallCnn) -> list[torch.optim.Optimizer]:
    weights = dict(network.named_parameters())
    hidden_weights = [weights.pop(name) for name in ("body.2.weight", "body.7.weight")]
    return [
        _Muon(hidden_weights, {"lr": 0.06, "weight_decay": 0.02}),
        torch.optim.AdamW(weights.values(), 4e-3, weight_decay=0.05),
    ]


def _compute_rate_factor(step: int, steps: int) -> float:
    return min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps), 1)
