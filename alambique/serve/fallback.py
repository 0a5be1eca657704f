"""Pass a request to the big model as it came, and its reply back as it comes."""

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

import httpx2
from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from alambique.backends.remote import LOOPBACK, Api, Role
from alambique.data.rows.logs import MARK
from alambique.serve.replies import EVENT_STREAM, event
from alambique.serve.routing import parse_body
from alambique.serve.web import BadRequest

FALLBACK = Role("fallback", "--fallback", "--api-model", "ALAMBIQUE_API_KEY")
TIMEOUT = httpx2.Timeout(600, connect=10, pool=30)
CONNECTIONS = 512
PASSED_HEADERS = ("content-type", "retry-after", "x-request-id", "x-should-retry", "x-ratelimit-")
OBJECT_START = re.compile(rb'^(\s*|data: ?)\{(?=\s*")', re.MULTILINE)
SHORTEST_SECRET = 8  # A shorter key is a placeholder, such as "none", which a reply may hold as a word.

OnReply = Callable[[bytes, bool], Awaitable[None]]  # It takes a successful reply, and whether that was streamed.


class Fallback:
    def __init__(self, url: str, model: str | None) -> None:
        api = Api(url, FALLBACK, retries=0)
        self.url, self._model, self._key = api.url, model, api.client.api_key
        # Redirects are not followed, and no header of the client's is passed on, so each key reaches one address.
        self._client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"},
            timeout=TIMEOUT,
            limits=httpx2.Limits(max_connections=CONNECTIONS),
            trust_env=urlsplit(api.url).hostname not in LOOPBACK,
        )

    def without_key(self, content: bytes) -> bytes:
        return content.replace(self._key.encode(), b"(the key)") if len(self._key) >= SHORTEST_SECRET else content

    async def answer(self, content: bytes, mark: dict[str, Any], on_reply: OnReply) -> Response:
        """Return the big model's reply, with `mark` added if it is no error. Raise BadRequest if there is none."""
        if self._model:
            content = json.dumps(parse_body(content) | {"model": self._model}).encode()
        try:
            request = self._client.build_request("POST", f"{self.url}/chat/completions", content=content)
            reply = await self._client.send(request, stream=True)
            headers = {name: value for name, value in reply.headers.items() if name.startswith(PASSED_HEADERS)}
            if reply.is_success and headers.get("content-type", "").startswith(EVENT_STREAM):
                return StreamingResponse(self._relay(reply, mark, on_reply), reply.status_code, headers)
            said = self.without_key(await reply.aread())
        except httpx2.HTTPError as error:
            status = 504 if isinstance(error, httpx2.TimeoutException) else 502
            cause = "took too long" if status == 504 else "cannot be reached"
            raise BadRequest(f"the student cannot answer this request, and the fallback {cause}.", status) from None
        if 300 <= reply.status_code < 400:
            raise BadRequest("the fallback answered with a redirect. Give --fallback its final address.", 502)
        if reply.is_success:
            await on_reply(said, False)
        return Response(_marked(said, mark) if reply.is_success else said, reply.status_code, headers)

    async def _relay(self, reply: httpx2.Response, mark: dict[str, Any], on_reply: OnReply) -> AsyncIterator[bytes]:
        """Yield the stream's lines as they are completed, with the mark in its first event."""
        whole, partial, is_marked = bytearray(), b"", False
        try:
            async for chunk in reply.aiter_bytes():
                lines, end, partial = (partial + chunk).rpartition(b"\n")
                lines = self.without_key(lines + end)
                whole += lines
                if lines.rstrip().endswith(b"[DONE]"):  # A client hangs up on reading this, which cancels us.
                    await on_reply(bytes(whole), True)
                    whole.clear()
                yield lines if is_marked else _marked(lines, mark)
                is_marked = is_marked or bool(OBJECT_START.search(lines))
            if whole.strip():
                await on_reply(bytes(whole + self.without_key(partial)), True)
            yield self.without_key(partial)
        except httpx2.HTTPError:
            yield b"\n" + event({"error": {"code": 502, "message": "the fallback broke off its reply."}})
        finally:
            await reply.aclose()


def _marked(content: bytes, mark: dict[str, Any]) -> bytes:
    """Add our key to the first JSON object, and leave every other byte as it is."""
    return OBJECT_START.sub(lambda start: b'%b"%b":%b,' % (start[0], MARK.encode(), to_json(mark)), content, count=1)
