"""What our own HTTP servers share: refusals, access, limits, static pages and the loop that runs them."""

import hmac
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from alambique.backends.remote import LOOPBACK
from alambique.runs.signals import on_stop_signals

MAX_BODY_BYTES = 1 << 20
GRACE_SECONDS = 5
PAGES = Path(__file__).with_name("page")
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'"}


class BadRequest(Exception):
    def __init__(self, message: str, status: int = 422) -> None:
        super().__init__(message)
        self.status = status


def new_app(front_page: str) -> FastAPI:
    """Return an application with `/health` and the pages, which turns a BadRequest into an error in JSON."""
    app = FastAPI(openapi_url=None)

    @app.exception_handler(BadRequest)
    async def refuse(_: Request, error: BadRequest) -> Response:
        return json_response({"error": {"code": error.status, "message": str(error)}}, error.status)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    add_page(app, "/", front_page)
    for file in sorted(PAGES.iterdir()):
        if file.suffix in (".js", ".css"):
            add_page(app, f"/{file.name}", file.name)
    return app


def add_page(app: FastAPI, path: str, name: str) -> None:
    content = (PAGES / name).read_bytes()

    async def page(_: Request) -> Response:
        return Response(content, headers=PAGE_HEADERS, media_type=MEDIA_TYPES[Path(name).suffix])

    app.add_route(path, page)


def run(app: FastAPI, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Answer on `listener` until a signal asks to stop."""
    # Headers and body are sent apart, and without this the body would wait 40 ms for the client's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    quiet: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "proxy_headers": False}
    server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=GRACE_SECONDS, **quiet))
    with on_stop_signals(lambda *_: setattr(server, "should_exit", True)):
        on_ready()  # The socket already listens, so an early client only waits.
        server.run([listener])


def json_response(content: object, status: int = 200) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, media_type="application/json")


def check_key(request: Request, keys: Sequence[str]) -> None:
    if keys:
        given = request.headers.get("authorization") or request.headers.get("x-api-key", "")
        sent = given.removeprefix("Bearer ").encode("latin-1")  # This undoes the decoding of headers.
        if not any(hmac.compare_digest(sent, key.encode(errors="surrogateescape")) for key in keys):
            raise BadRequest("the key is missing or wrong. Send it in the header Authorization: Bearer KEY.", 401)


def check_origin(request: Request) -> None:
    """Refuse what a page of another site sends, also one whose own name was made to point at this machine."""
    host = request.headers.get("host", "")
    try:
        is_here = urlsplit(f"//{host}").hostname in LOOPBACK
    except ValueError:
        is_here = False
    if not is_here or request.headers.get("origin", f"http://{host}") != f"http://{host}":
        raise BadRequest(
            "the fallback costs money, so other origins are refused. Set LLAMA_API_KEY to allow them.", 403
        )


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise BadRequest(f"too many tokens: the body is over the limit of {limit:,} bytes.", 413)
    except ClientDisconnect:
        raise BadRequest("the connection closed before the body's end.", 400) from None
    return bytes(body)
