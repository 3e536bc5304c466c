"""`MODEL@ADDRESS`: a vision-language model behind an OpenAI-compatible API. It returns text, not scores."""

import base64
import os
import re
import ssl
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import httpx
import numpy as np
import torch

from dissonance.errors import DissonanceError
from dissonance.io.files import compute_digest
from dissonance.io.images import Size, encode_image, limit_image_size
from dissonance.io.retries import compute_retry_delay
from dissonance.models.loaders import LoadedNetwork, LoadRequest
from dissonance.models.network import Network
from dissonance.models.questions import OUT_OF_TOKENS, Question, Respondent
from dissonance.models.replies import FILTERED, REFUSED, TRUNCATED, Reply
from dissonance.models.spec import HOSTED

KEY_VARIABLE = "DISSONANCE_API_KEY"
"""Providers' variables are not read by default, since their keys would then be sent to any address."""
MAX_ATTEMPTS = 8
INITIAL_DELAY = 1.0
MAX_DELAY = 120.0

_TIMEOUT = httpx.Timeout(600, connect=10)
_TRANSIENT_STATUSES = {408, 409, 429, *range(500, 600)} - {501, 505}
_FILTER_REASON = re.compile(
    r"content_filter|content_policy_violation|ContentPolicyViolation|ResponsibleAIPolicyViolation"
    r"|data_inspection_failed|SAFETY|PROHIBITED_CONTENT|RECITATION|BLOCKLIST|SPII"
)
"""The error codes and finish reasons of OpenAI, Azure, LiteLLM, Alibaba and Gemini."""
_TOKEN_LIMITS = {"max_tokens", "max_completion_tokens"}
_CONNECTION_LOST = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError, httpx.ReadTimeout)
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class HostedNetwork(Respondent):
    """Stores the name of the API key's environment variable, never the key."""

    runtime = "a hosted service"
    device = torch.device("cpu")
    method = "The options are shuffled for each image. Any other reply counts as no answer."

    def __init__(
        self,
        model: str,
        address: str,
        size: Size,
        arguments: Mapping[str, Any] | None,
        key_variable: str | None,
        concurrency: int,
    ) -> None:
        self.size, self.concurrency = size, concurrency
        self._model, self._url = model, _parse_endpoint(address)
        self._has_default_arguments = arguments is None
        self._arguments = {"temperature": 0} if arguments is None else dict(arguments)
        self._accepted_arguments = self._arguments
        """`_arguments`, as `_adapt_arguments` has changed them for this service."""
        self._has_connected = False
        self._key_variable = key_variable or KEY_VARIABLE
        self._host = self._url.netloc.decode()

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        raise self._create_no_scores_error()

    def _create_no_scores_error(self) -> DissonanceError:
        return DissonanceError(
            f"{self._model} is hosted, and gives text without scores. Only the judgments lens can use it."
        )

    def compute_fingerprint(self) -> str:
        prompt = self.format_prompt(range(len(self.options)))
        return compute_digest(str(self._url), self._model, sorted(self._arguments.items()), self.size, prompt)

    def to_device(self, device: str | None) -> Network:
        return self

    def describe_cost(self, passes: int) -> str:
        raise self._create_no_scores_error()

    def describe_reply_cost(self, count: int) -> str:
        return f"is asked about {count:,} {'image' if count == 1 else 'images'}, at {self._host}."

    def request_reply(self, image: np.ndarray, order: Sequence[int], stopped: threading.Event) -> Reply:
        png = base64.b64encode(encode_image(limit_image_size(image, max(self.size)))).decode()
        content = [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}},
            {"type": "text", "text": self.format_prompt(order)},
        ]
        body = {"model": self._model, "messages": [{"role": "user", "content": content}]}
        arguments = self._accepted_arguments
        response = self._post_with_retries(arguments | body, stopped)
        while (adapted := self._adapt_arguments(arguments, response)) != arguments:
            arguments = self._accepted_arguments = adapted
            response = self._post_with_retries(arguments | body, stopped)
        text, non_answer = self._parse_response(response)
        if non_answer == TRUNCATED and _TOKEN_LIMITS & arguments.keys():
            raise DissonanceError(f"{self._model} {OUT_OF_TOKENS}")
        return Reply(self._redact_key(text), non_answer, self._has_default_arguments and not arguments)

    def _adapt_arguments(self, arguments: dict[str, Any], response: httpx.Response) -> dict[str, Any]:
        """Reasoning models reject `temperature`, and have another name for `max_tokens`."""
        if response.status_code not in (400, 422):
            return arguments
        if self._has_default_arguments and "temperature" in response.text.lower():
            return {}
        if "max_completion_tokens" in response.text:
            return {name.replace("max_tokens", "max_completion_tokens"): v for name, v in arguments.items()}
        return arguments

    def _parse_response(self, response: httpx.Response) -> tuple[str, str]:
        """The `text` and `non_answer` of a `Reply`."""
        if response.status_code == 400 and _FILTER_REASON.search(response.text):
            return "", FILTERED
        if not response.is_success:
            raise self._create_http_error(response)
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            choice = response.json()["choices"][0]
            reason, message = str(choice.get("finish_reason")), choice.get("message") or {}
            content = message.get("content") or ""
            if isinstance(content, list):  # Mistral sends its reasoning as a part of another type.
                content = "".join(part["text"] for part in content if part["type"] == "text")
            if _FILTER_REASON.search(reason):
                return "", FILTERED
            if message.get("refusal") or reason == "refusal":
                return (message.get("refusal") or content).strip(), REFUSED
            if reason in ("length", "model_length", "MAX_TOKENS"):
                return content.strip(), TRUNCATED
            if message and reason not in ("error", "abort"):
                return content.strip(), ""
        raise DissonanceError(
            f"{self._url} did not reply as an OpenAI-compatible service does, or aborted its reply. The "
            "replies so far are kept."
        )

    def _post_with_retries(self, body: dict[str, Any], stopped: threading.Event) -> httpx.Response:
        for attempt in range(MAX_ATTEMPTS):
            is_last = attempt == MAX_ATTEMPTS - 1
            try:
                response = self._post(body)
            except httpx.HTTPError as error:
                # An address that has never accepted a connection is more likely wrong than busy.
                self._has_connected |= isinstance(error, _CONNECTION_LOST)
                if is_last or not self._has_connected or stopped.wait(_compute_delay({}, attempt)):
                    raise DissonanceError(
                        f"Cannot reach {self._host} for {self._model} ({type(error).__name__}). Check the "
                        "address, and run this again: the replies so far are kept."
                    ) from None
            else:
                self._has_connected = True
                is_final = is_last or response.status_code not in _TRANSIENT_STATUSES
                if is_final or stopped.wait(_compute_delay(response.headers, attempt)):
                    break
        return response

    def _get_key(self) -> str:
        return os.environ.get(self._key_variable, "").strip()

    def _redact_key(self, text: str) -> str:
        """Some services quote the key. Placeholders such as "x" are too short to be secrets."""
        return text.replace(self._get_key(), "…") if len(self._get_key()) >= 8 else text

    def _post(self, body: dict[str, Any]) -> httpx.Response:
        key = self._get_key()
        if not (key.isascii() and key.isprintable()):
            raise DissonanceError(
                f"{self._key_variable} contains non-ASCII or control characters. Set it again."
            )
        remote = self._url.host not in _LOOPBACK_HOSTS
        if key and remote and self._url.scheme == "http":
            raise DissonanceError(
                f"The key in {self._key_variable} would go to {self._host} unencrypted. Use https or an SSH "
                "tunnel, or unset it."
            )
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # Bypass proxies for loopback hosts: they cannot reach them, and would see the key.
        context = _get_ssl_context(remote, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        return httpx.post(
            self._url, json=body, headers=headers, timeout=_TIMEOUT, trust_env=remote, verify=context
        )

    def _create_http_error(self, response: httpx.Response) -> DissonanceError:
        message = response.text
        with suppress(ValueError, LookupError, TypeError):
            message = str(response.json()["error"]["message"])
        message = " ".join(self._redact_key(message).split())[:300].rstrip(".")
        if response.status_code in (401, 403):
            advice = f"Put a key that may use it in the environment variable {self._key_variable}."
        elif response.status_code in _TRANSIENT_STATUSES:
            advice = "Run this again later, or with a lower `concurrency`: the replies so far are kept."
        else:
            advice = "Check the model's name, its `arguments`, and the address, which usually ends in /v1."
        return DissonanceError(
            f"{self._host} refused {self._model} (HTTP {response.status_code}): "
            f"{message or response.reason_phrase}. {advice}"
        )


@cache
def _get_ssl_context(trust_env: bool, *certificate_paths: str | None) -> ssl.SSLContext:
    """Loading the certificates takes tens of milliseconds. `certificate_paths` are only the cache's key."""
    return httpx.create_ssl_context(trust_env=trust_env)


def _parse_endpoint(address: str) -> httpx.URL:
    """The address is not quoted in errors, in case it holds a key."""
    try:
        url = httpx.URL(address.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise DissonanceError("The ADDRESS in MODEL@ADDRESS must be a URL such as http://localhost:8000/v1.")
    if url.userinfo or url.query or url.fragment:
        raise DissonanceError(
            f"A hosted model's address takes no password or query. Put the key in {KEY_VARIABLE}."
        )
    return url


def _compute_delay(headers: Mapping[str, str], attempt: int) -> float:
    return min(compute_retry_delay(headers, attempt, INITIAL_DELAY, jitter=0.5), MAX_DELAY)


def can_load(request: LoadRequest) -> bool:
    return bool(re.fullmatch(HOSTED, request.architecture))


def load(request: LoadRequest) -> LoadedNetwork:
    spec = request.spec
    request.reject_key("weights", "a hosted model")
    model, address = re.findall(HOSTED, request.architecture)[0]
    network = HostedNetwork(
        model,
        address,
        request.resolve_input_size(1024),
        spec.arguments,
        spec.key_variable,
        spec.concurrency or 4,
    )
    return LoadedNetwork(
        network, prompts=Question(spec.question), keys=("question", "key_variable", "concurrency")
    )
