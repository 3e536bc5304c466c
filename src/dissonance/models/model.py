"""A loaded model: its network, its input and its classes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit, softmax

from dissonance import inference
from dissonance.errors import DissonanceError, format_list, warn
from dissonance.io.cache import open_user_cache
from dissonance.io.classes import Classes
from dissonance.io.files import PathLike, compute_digest
from dissonance.io.images import Size, as_image, resize_image, resize_labels
from dissonance.io.text import as_path
from dissonance.models.heads import Examples, fit_head, read_examples
from dissonance.models.identity import Identity, create_probe_images
from dissonance.models.network import Network, Prompts
from dissonance.models.pytorch import TorchNetwork
from dissonance.models.questions import Respondent


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A vision model, as `load_model` returns it.

    Attributes
    ----------
    name : str
        Its name in reports and results.
    classes : Classes
        Its classes in output order; ``classes.names`` lists them. An error for a model that has none.
    has_classes : bool
        False for a backbone, and for a model that `takes_classes`.
    takes_classes : bool
        True for a zero-shot or vision-language model that has not been given its classes yet.
    input_size : (int, int)
        The height and width that images are resized to.
    crop_pct : float or None
        The share of an image's shorter side that it sees, if it crops the centre.
    mean, std : tuple of float
        The normalisation of red, green and blue, from 0 to 1.
    multi_label : bool
        Whether each class has a probability of its own, so that they need not sum to 1.
    accuracy : float or None
        Top-1 accuracy on your own test set, if you gave it.
    doubts : tuple of str
        What was assumed about it, in sentences.
    notices : tuple of str
        Those, and the prompts or examples that gave it its classes. Reports repeat them.
    device : torch.device
        Where it runs.
    module : torch.nn.Module
        A private copy of its layers, in evaluation mode. An error for an ONNX file.
    fingerprint : str
        The key of its cached results.

    Examples
    --------
    >>> model = dn.load_model("resnet18.a1_in1k")
    >>> logits = model.logits([dn.read_image("cat.jpg")])
    >>> logits.shape
    (1, 1000)
    >>> top_class = model.classes.names[logits.argmax()]
    """

    name: str
    network: Network
    known_classes: Classes | None
    input_size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    n_outputs: int
    gives_probabilities: bool
    multi_label: bool
    accuracy: float | None
    assumed: tuple[str, ...] = ()
    """The `ModelSpec` fields that were omitted and given a default."""
    prompts: Prompts | None = None
    """Converts class names to a head or a question. None once the model has classes."""
    examples: Examples | None = None
    """The examples that its head was fitted to."""
    method: str | None = None
    """How it obtained its classes, as a sentence that follows its name."""
    crop_pct: float | None = None

    def __repr__(self) -> str:
        unnamed = "takes the task's classes" if self.takes_classes else f"embedding of {self.n_outputs}"
        outputs = f"{len(self.classes)} classes" if self.has_classes else unnamed
        return f"<Model {self.name}: {outputs}, input {self.input_size}, on {self.device}>"

    @property
    def has_classes(self) -> bool:
        return self.known_classes is not None

    @property
    def takes_classes(self) -> bool:
        return self.prompts is not None

    @property
    def classes(self) -> Classes:
        if self.takes_classes:
            raise DissonanceError(
                f'{self.name} has no classes of its own. Name them, as in classes = ["cat", "dog"], in a '
                "TOML file or to load_model."
            )
        if self.known_classes is None:
            raise DissonanceError(
                f"{self.name} has no classes: it returns an embedding of {self.n_outputs:,} numbers. To fit "
                "a head to it, give `examples`: a directory of other images, with a directory for each "
                "class. The grid and concepts lenses need none."
            )
        return self.known_classes

    @property
    def notices(self) -> tuple[str, ...]:
        return (*self.doubts, f"{self.name} {self.method}") if self.method else self.doubts

    @property
    def doubts(self) -> tuple[str, ...]:
        assumptions = [f"{key} = {list(getattr(self, key))}" for key in self.assumed if key != "classes"]
        if "classes" in self.assumed and self.n_outputs in (1000, 1001):
            assumptions.append("ImageNet's classes")
        if not assumptions:
            return ()
        return (
            f"For {self.name}, the usual values were assumed: {format_list(assumptions)}. "
            "If it was trained otherwise, say so in its TOML file or to load_model.",
        )

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def module(self) -> torch.nn.Module:
        """The PyTorch network, for work that needs its layers."""
        if self.network.module is None:
            raise DissonanceError(
                f"{self.name} runs in {self.network.runtime}, and this needs a PyTorch model's layers."
            )
        return self.network.module

    def with_module(self, module: torch.nn.Module, name: str) -> "Model":
        """A model with the same preprocessing and classes, and `module` as its network."""
        return replace(self, name=name, network=TorchNetwork(module, str(self.device)))

    def for_task(
        self, classes: Sequence[str], examples: PathLike | None = None, question: str | None = None
    ) -> "Model":
        """The model, ready to choose among a task's classes. One that has classes of its own is unchanged.

        A zero-shot or vision-language model takes these as its classes, and the latter the task's `question`.
        A backbone gets a head that is fitted to `examples`, a directory with a directory for each class.
        """
        if self.takes_classes:
            if classes and all(name.lstrip("-").isdecimal() for name in classes):
                raise DissonanceError(
                    f"The task's classes are numbers ({format_list(classes, 4)}), which tell "
                    f"{self.name} nothing "
                    "if they are codes. Name its `classes` in a TOML file, and match them with a mapping."
                )
            wnids = Classes.from_names(classes).wnids
            return self.with_classes(Classes(tuple((name,) for name in classes), wnids), question)
        if examples is not None and not self.has_classes:
            return self.with_examples(examples)
        _ = self.classes  # Raises for a backbone.
        return self

    def with_classes(self, classes: Classes, question: str | None = None) -> "Model":
        """A copy of a model that `takes_classes`, which chooses among `classes`."""
        if self.prompts is None:
            raise DissonanceError(f"{self.name} does not take its classes as text.")
        words = [
            _format_class_name(name, wnid) for name, wnid in zip(classes.names, classes.wnids, strict=True)
        ]
        if len(set(words)) < max(len(words), 2):
            repeated = [word for word in dict.fromkeys(words) if words.count(word) > 1]
            raise DissonanceError(
                f"{self.name} needs two or more `classes` to choose among, with different names, not "
                f"{format_list(map(repr, repeated * 2 or words))}. Name them in a TOML file or to load_model."
            )
        network, method = self.prompts.apply(self.network, words, question)
        return replace(
            self, network=network, known_classes=classes, n_outputs=len(classes), prompts=None, method=method
        )

    def with_examples(self, folder: PathLike) -> "Model":
        """A copy of a backbone, with a logistic head fitted to the class directories in `folder`."""
        if self.has_classes or self.network.module is None:
            raise DissonanceError(
                f"`examples` are for fitting a head to a backbone, and {self.name} is none."
            )
        examples = read_examples(as_path(folder))
        training_digest = compute_digest("logistic", self.fingerprint, examples.fingerprint)

        images = [inference.LazyImage.from_file(path) for path in examples.paths]
        head = fit_head(inference.compute_embeddings(self, images), examples.labels)
        return replace(
            self,
            network=head.attach_to(self.network, training_digest),
            known_classes=Classes.from_names(examples.classes),
            n_outputs=len(examples.classes),
            multi_label=False,
            prompts=None,
            examples=examples,
            method=(
                f"has no classes of its own. A logistic head was fitted to its embeddings of "
                f"{len(examples.paths):,} examples in {len(examples.classes):,} classes, from the directory "
                f"“{as_path(folder).resolve().name}”. Its results depend on those examples."
            ),
        )

    def announce(self, passes: int) -> None:
        """For a vision-language model, warn how long `passes` forward passes will take."""
        if passes and (cost := self.network.describe_cost(passes)):
            warn(f"{self.name} {cost}")

    def refuse_examples(self, images: Iterable[np.ndarray]) -> None:
        """Raise if any of `images` is an example that the head was fitted to. Without a head, read none."""
        if self.examples is None:
            return
        for image in images:
            if copy := self.examples.find_copy(as_image(image)):
                raise DissonanceError(
                    f"{self.name}'s head was fitted to {copy}, which is also among the images to be scored. "
                    "Give it `examples` that share no image with them."
                )

    def compute_scaled_size(self, shape: tuple[int, ...]) -> Size:
        """The size to which an image of `shape` is resized before any crop."""
        if self.crop_pct is None:
            return self.input_size
        height, width = (int(side / self.crop_pct) for side in self.input_size)
        return max(height, width * shape[0] // shape[1]), max(width, height * shape[1] // shape[0])

    def crop_scaled(self, array: np.ndarray) -> np.ndarray:
        """The central `input_size` pixels of an image or map that has the scaled size."""
        height, width = self.input_size
        top, left = round((array.shape[0] - height) / 2), round((array.shape[1] - width) / 2)
        return array[top : top + height, left : left + width]

    def prepare_pixels(self, image: np.ndarray) -> np.ndarray:
        """The uint8 pixels of an image that the network sees, at `input_size`."""
        image = as_image(image)
        return self.crop_scaled(resize_image(image, self.compute_scaled_size(image.shape)))

    def prepare_labels(self, labels: np.ndarray) -> np.ndarray:
        """An image's segment map or mask, aligned with `prepare_pixels`."""
        return self.crop_scaled(resize_labels(labels, self.compute_scaled_size(labels.shape)))

    def prepare(self, image: np.ndarray) -> np.ndarray:
        """A uint8 image as the network's input: `prepare_pixels`, normalised, as float32 (3, h, w)."""
        self.refuse_examples([image])
        pixels = self.prepare_pixels(image)
        levels = ((np.arange(256)[:, None] / 255 - self.mean) / self.std).astype(np.float32)
        levels = np.broadcast_to(levels, (256, 3))
        return np.stack([levels[:, channel].take(pixels[..., channel]) for channel in range(3)])

    def outputs(
        self, images: Iterable[np.ndarray], batch_size: int = 8, view: torch.nn.Module | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the raw outputs for uint8 `images` in chunks: the network's, or those of a wrapper `view`."""
        return inference.iterate_outputs(self, images, batch_size, view)

    def logits(self, images: Iterable[np.ndarray], batch_size: int = 8) -> np.ndarray:
        """One row of logits for each uint8 image, one column for each class. Images are streamed."""
        empty = np.empty((0, len(self.classes)))
        return np.concatenate([empty, *map(self.to_logits, self.outputs(images, batch_size))])

    def classify(
        self,
        images: Iterable[np.ndarray],
        groups: Iterable[Sequence[int]] | None = None,
        *,
        half_precision: bool = True,
    ) -> np.ndarray:
        """The index of each uint8 image's top class, or of the group of classes that is likeliest on average.

        With `half_precision`, many images run in bfloat16, and close decisions are repeated in float32.
        """
        chunks = inference.iterate_choices(
            self, images, [list(group) for group in groups or ()], half_precision
        )
        return np.concatenate([np.empty(0, int), *chunks])

    def to_logits(self, outputs: np.ndarray) -> np.ndarray:
        """The network's outputs as logits of its classes. A lone output z becomes (−z, z)."""
        outputs = outputs.astype(np.float64)
        if not np.isfinite(outputs).all():
            raise DissonanceError(f"{self.name} gave an output that is not a finite number.")
        if self.gives_probabilities:
            against = np.log((1 - outputs).clip(1e-8)) if self.n_outputs == 1 or self.multi_label else 0
            outputs = np.log(outputs.clip(1e-45)) - against
        # Slicing from the end drops the background class of a network with 1,001 outputs.
        return np.hstack([-outputs, outputs]) if self.n_outputs == 1 else outputs[:, -len(self.classes) :]

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Each class's probability, from rows of `logits`."""
        if self.multi_label:
            return expit(logits)
        # A lone logit z stands as (−z, z), and its sigmoid is the softmax of half of that.
        return softmax(logits / 2 if self.n_outputs == 1 else logits, axis=1)

    def compute_label_probability(
        self, logits: np.ndarray, members: Sequence[int] | np.ndarray
    ) -> np.ndarray:
        """The probability of any of the classes `members`, for each row of `logits`."""
        probabilities = self.probabilities(logits)[:, members]
        is_independent = self.multi_label and len(members) > 1
        return 1 - (1 - probabilities).prod(axis=1) if is_independent else probabilities.sum(axis=1)

    @property
    def fingerprint(self) -> str:
        """Differs between models whose weights, code, state, preprocessing or probe outputs differ."""
        return self.compute_identity().resolve_key(open_user_cache("identities", expires=False))

    def compute_identity(self) -> Identity:
        """The model's current identity, which changes if its module or the module's globals are mutated."""
        network = self.network
        network.detect_changes(self.input_size)
        revision, previous = vars(self).get("_last_identity", (None, None))
        weights_hash = previous.weights_hash if revision == network.revision else self._hash_weights()
        definition_hash, outputs = "", np.empty(0)
        if not isinstance(network, Respondent):  # Its probes would be slow or billed.
            images = map(replace(self, examples=None).prepare, create_probe_images(self.input_size))
            definition_hash, outputs = network.run_probes(np.stack([*images]))
        identity = Identity(
            weights_hash=weights_hash, definition_hash=definition_hash, outputs=outputs.tolist()
        )
        if revision == network.revision and not identity.matches(previous):
            network.revision += 1
        vars(self)["_last_identity"] = network.revision, identity
        return identity

    def _hash_weights(self) -> str:
        n_classes = len(self.known_classes or ())
        parts = [
            self.network.compute_fingerprint(),
            self.input_size,
            self.mean,
            self.std,
            n_classes,
            self.gives_probabilities,
        ]
        # Unset options are omitted, so that stored results keep their keys.
        parts += ["multi-label"] if self.multi_label else []
        parts += [("crop_pct", self.crop_pct)] if self.crop_pct else []
        return compute_digest(*parts)


def _format_class_name(name: str, wnid: str | None) -> str:
    """A class name for a prompt: "fire_truck" as "fire truck", and a WordNet id as its first lemma."""
    return (Classes.from_names([name]).names[0] if wnid else name).replace("_", " ")
