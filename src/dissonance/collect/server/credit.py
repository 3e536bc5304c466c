"""Request SONA credit from the server, with retries."""

import asyncio
import contextlib
import html
import re
import time
from functools import partial
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx

from dissonance.collect.server.writer import DatabaseUnavailableError, Writer
from dissonance.study.database import Connection, Row
from dissonance.study.identity_queries import GRANTED, claim_due_credit, update_identity
from dissonance.study.settings import Settings

_POLL_SECONDS = 1
_TIMEOUT_SECONDS = 20
_MAX_RETRY_SECONDS = 3600
MAX_REFUSALS = 5
"""Retries end after SONA has refused this many of one person's requests with a reason."""
OUTAGE_SECONDS = 24 * 3600
"""Any other failure is retried for this long after the run."""


class CreditReply(NamedTuple):
    outcome: str
    is_refusal: bool = False


def build_credit_url(credit_url: str, survey_code: str) -> str:
    """Return `credit_url` with its `survey_code` parameter replaced."""
    parts = urlsplit(credit_url)
    query = dict(parse_qsl(parts.query)) | {"survey_code": survey_code}
    return parts._replace(query=urlencode(query)).geturl()


def parse_credit_reply(credit_url: str, status: int, body: str) -> CreditReply:
    if re.search(r"<(\w+:)?credit_status>\s*G\s*<", body):
        return CreditReply(GRANTED)
    errors = re.search(r"<(?:\w+:)?Errors\b[^>]*>(.*?)</(?:\w+:)?Errors>", body, re.DOTALL)
    reason = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", errors[1])).split()) if errors else ""
    if not reason:
        return CreditReply(f"SONA did not grant it (HTTP {status})")
    # A previous request succeeded, but its reply was lost.
    if re.search(r"already (received credit|participated)", reason, re.IGNORECASE):
        return CreditReply(GRANTED)
    if token := dict(parse_qsl(urlsplit(credit_url).query)).get("credit_token"):
        reason = reason.replace(token, "…")
    return CreditReply(f"SONA said: {reason[:300]}", is_refusal=True)


async def grant_credit(settings: Settings, writer: Writer) -> None:
    async with httpx.AsyncClient(timeout=None, follow_redirects=True) as client:
        while True:
            with contextlib.suppress(DatabaseUnavailableError):
                while due := await writer.submit(lambda c: claim_due_credit(c, 3 * _TIMEOUT_SECONDS)):
                    reply = await _request_credit(
                        client, settings.get_posting(due.task).credit_url, due.recruiter_id
                    )
                    await writer.submit(partial(_record_reply, due=due, reply=reply))
            await asyncio.sleep(_POLL_SECONDS)


async def _request_credit(client: httpx.AsyncClient, credit_url: str, survey_code: str) -> CreditReply:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            response = await client.get(build_credit_url(credit_url, survey_code))
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:  # Its message may hold the token.
        return CreditReply(f"SONA could not be reached ({type(error).__name__})")
    return parse_credit_reply(credit_url, response.status_code, response.text)


def _record_reply(connection: Connection, due: Row, reply: CreditReply) -> None:
    now = time.time()
    elapsed, refusal_count = now - due.finished, (due.credit_refusals or 0) + reply.is_refusal
    if reply.is_refusal:  # A count, so that slow requests do not consume other participants' retries.
        should_retry, delay = refusal_count < MAX_REFUSALS, _POLL_SECONDS * 2 ** (refusal_count - 1)
    else:
        should_retry, delay = reply.outcome != GRANTED and elapsed < OUTAGE_SECONDS, elapsed
    retry_at = now + min(max(delay, _POLL_SECONDS), _MAX_RETRY_SECONDS) if should_retry else None
    update_identity(
        connection, due.participant, credit=reply.outcome, credit_due=retry_at, credit_refusals=refusal_count
    )
