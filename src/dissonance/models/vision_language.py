"""A local vision-language model. An option's logit is its log-probability."""

import copy
import inspect
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.special import logsumexp

from dissonance.errors import DissonanceError
from dissonance.io.files import compute_digest
from dissonance.io.images import Size, resize_image
from dissonance.models.devices import enforce_float32, pick_device
from dissonance.models.network import Network
from dissonance.models.pretrained import Pretrained, suppress_transformers_output
from dissonance.models.questions import Respondent
from dissonance.models.replies import Reply

Tokens = tuple[int, ...]

_ANSWER_BATCH_SIZE = 16

_inference_lock = threading.Lock()
"""Tokenizers, and some models, keep state during a pass."""


class VisionLanguageNetwork(Respondent):
    """The image and the question are encoded once, and every answer continues from there."""

    runtime = "transformers"
    method = (
        "Each option is scored by the probability of that whole answer. The options are shuffled for each "
        "image in judgments, and keep this order in explanations."
    )

    def __init__(self, pretrained: Pretrained, size: Size, device: str | None) -> None:
        self.device, self.size, self._name = pick_device(device), size, pretrained.name
        self._files_digest, self._thread_count = pretrained.fingerprint, torch.get_num_threads()
        self._processor = pretrained.read("AutoProcessor")
        if not getattr(self._processor, "chat_template", None):
            raise DissonanceError(f"{self._name} has no chat template. Use its instruction-tuned variant.")
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            self._processor.image_processor.do_image_splitting = False
        self._model = pretrained.load_module("AutoModelForImageTextToText").eval().to(self.device)
        self._is_verified = False

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        images = np.rint(batch.transpose(0, 2, 3, 1).clip(0, 1) * 255).astype(np.uint8)
        return np.array([self.score_options(image, range(len(self.options))) for image in images], np.float32)

    def request_reply(self, image: np.ndarray, order: Sequence[int], stopped: threading.Event) -> Reply:
        return Reply(self.options[int(self.score_options(resize_image(image, self.size), order).argmax())])

    def compute_fingerprint(self) -> str:
        return compute_digest(
            self._files_digest, self.size, self.format_prompt(range(len(self.options))), self.options
        )

    def to_device(self, device: str | None) -> Network:
        if pick_device(device) == self.device and torch.get_num_threads() == self._thread_count:
            return self
        moved = copy.copy(self)
        moved.device, moved._thread_count = pick_device(device), torch.get_num_threads()
        if moved.device != self.device:
            moved._model = copy.deepcopy(self._model).to(moved.device)
        return moved

    def describe_cost(self, passes: int) -> str:
        grey, order = np.full((*self.size, 3), 128, np.uint8), range(len(self.options))
        if not self._is_verified:
            self.score_options(grey, order)
        start = time.perf_counter()
        self.score_options(grey, order)
        seconds = time.perf_counter() - start
        return (
            f"takes {seconds:.1f} s a pass on {self.device}, so {passes:,} passes take about "
            f"{_format_duration(seconds * passes)}. If you stop it, the images that are done are kept."
        )

    def score_options(self, image: np.ndarray, order: Sequence[int]) -> np.ndarray:
        """Each option's log-probability as the whole answer, summed over `list_spellings`."""
        answers = [list_spellings(option, self.options) for option in self.options]
        with self._enter_inference():
            inputs, tokens = self._encode(
                image, self.format_prompt(order), [a for batch in answers for a in batch]
            )
            log_probabilities = self._compute_log_probabilities(inputs, list(tokens.values()))
            if not self._is_verified:
                longest = max(tokens.values(), key=len)
                self._verify_cached_scoring(inputs, longest, log_probabilities[longest])
        return np.array(
            [
                logsumexp([log_probabilities[answer_tokens] for answer_tokens in {tokens[a] for a in batch}])
                for batch in answers
            ]
        )

    @contextmanager
    def _enter_inference(self) -> Iterator[None]:
        with _inference_lock, torch.no_grad(), enforce_float32(), suppress_transformers_output():
            previous_thread_count = torch.get_num_threads()
            torch.set_num_threads(self._thread_count)  # `NetworkEngine` limits each caller to one thread.
            try:
                yield
            except (DissonanceError, MemoryError):
                raise
            except Exception as error:  # Architectures and chat templates raise different exceptions.
                raise DissonanceError(f"{self._name} cannot score answers to a question: {error}") from error
            finally:
                torch.set_num_threads(previous_thread_count)

    def _encode(
        self, image: np.ndarray, prompt: str, answers: list[str]
    ) -> tuple[dict[str, Any], dict[str, Tokens]]:
        """The model's inputs up to where answers begin, and each answer's tokens to the end of its turn."""
        content = [{"type": "image", "image": Image.fromarray(image)}, {"type": "text", "text": prompt}]
        user_turn = [{"role": "user", "content": content}]

        def encode_chat(messages: list[Any], **options: bool) -> list[int]:
            text = self._processor.apply_chat_template(messages, tokenize=False, **options)
            return self._processor.tokenizer.encode(
                text if options else text.rstrip(), add_special_tokens=False
            )

        start = encode_chat(user_turn, add_generation_prompt=True)
        answer_tokens = {
            answer: encode_chat(
                [*user_turn, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]
            )
            for answer in answers
        }
        # The prompt's last token, such as a space, may merge with an answer's first.
        columns = zip(start, *answer_tokens.values(), strict=False)
        shared_length = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
        inputs = self._processor.apply_chat_template(
            user_turn, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(self.device)
        length = inputs["input_ids"].shape[1] - (len(start) - shared_length)
        trimmed = inputs | {name: inputs[name][:, :length] for name in _list_token_inputs(inputs)}
        return dict(trimmed), {
            answer: tuple(tokens[shared_length:]) for answer, tokens in answer_tokens.items()
        }

    def _compute_log_probabilities(
        self, inputs: dict[str, Any], answers: list[Tokens]
    ) -> dict[Tokens, float]:
        # transformers is renaming this argument, one architecture at a time.
        key = "cache" if "cache" in inspect.signature(self._model.forward).parameters else "past_key_values"
        start = self._model(**inputs, use_cache=True, logits_to_keep=1)
        steps = {answer[:end] for answer in answers for end in range(1, len(answer) + 1)}
        next_tokens: dict[Tokens, list[int]] = {}
        for step in steps:
            next_tokens.setdefault(step[:-1], []).append(step[-1])
        token_log_probabilities: dict[Tokens, float] = {}

        def record(prefix: Tokens, logits: torch.Tensor) -> None:
            values = logits.log_softmax(-1)[next_tokens[prefix]].tolist()
            token_log_probabilities.update(
                {(*prefix, t): v for t, v in zip(next_tokens[prefix], values, strict=True)}
            )

        record((), start.logits[0, -1])
        # A row also scores each answer that is a prefix of it, such as "Cat" for "Cat.".
        rows = sorted(
            next_tokens.keys() - {prefix[:-1] for prefix in next_tokens} - {()}, key=lambda r: (len(r), r)
        )
        for first in range(0, len(rows), _ANSWER_BATCH_SIZE):
            batch = rows[first : first + _ANSWER_BATCH_SIZE]
            cache = copy.deepcopy(getattr(start, key))
            cache.batch_repeat_interleave(len(batch))
            padded = torch.tensor([row + row[-1:] * (len(batch[-1]) - len(row)) for row in batch])
            logits = self._model(input_ids=padded.to(self.device), **{key: cache}).logits
            for row, row_logits in zip(batch, logits, strict=True):
                for index in range(len(row)):
                    record(row[: index + 1], row_logits[index])
        return {
            answer: sum(token_log_probabilities[answer[: end + 1]] for end in range(len(answer)))
            for answer in answers
        }

    def _verify_cached_scoring(self, inputs: dict[str, Any], answer: Tokens, cached_score: float) -> None:
        """Compare one answer's score with and without the key-value cache, since position handling varies."""
        added = torch.tensor([answer], device=self.device)
        full_inputs = dict(inputs)
        for name in _list_token_inputs(inputs):
            tail = added if name == "input_ids" else inputs[name][:, -1:].expand_as(added)
            full_inputs[name] = torch.cat([inputs[name], tail], dim=1)
        logits = self._model(**full_inputs, logits_to_keep=len(answer) + 1).logits[0, -len(answer) - 1 : -1]
        if abs(logits.log_softmax(-1).gather(1, added.T).sum().item() - cached_score) > 0.01:
            raise DissonanceError(
                f"{self._name} gives different scores with and without its key-value cache, so it "
                "cannot be run here. Serve it, and name it as a hosted model."
            )
        self._is_verified = True


def list_spellings(option: str, options: Sequence[str]) -> list[str]:
    """`option` with and without an initial capital and a full stop, as people's answers are matched."""
    forms = [option, option[:1].upper() + option[1:]]
    spellings = dict.fromkeys(form + end for form in forms for end in ("", "."))
    return [text for text in spellings if text == option or text not in options]


def _list_token_inputs(inputs: Any) -> list[str]:
    """The names of the inputs that have a value for each token."""
    return [name for name, value in inputs.items() if getattr(value, "shape", 0) == inputs["input_ids"].shape]


def _format_duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"
