"""Serve a model at the address that the user chose: a language model with llama-server, any other here."""

import errno
import ipaddress
import logging
import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from alambique.backends import llama_server
from alambique.backends.remote import LOOPBACK
from alambique.errors import AlambiqueError, InputError
from alambique.models.resolve import ModelRef, resolve
from alambique.models.students import stored_plan
from alambique.runs.signals import on_stop_signals
from alambique.serve.weights import find_weights, home_of, is_student, prepare

if TYPE_CHECKING:
    from fastapi import FastAPI

    from alambique.serve.drop_in import BigModel

KEY = "LLAMA_API_KEY"  # llama-server reads it by itself, so the key is on no command line.
STDERR = 2

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listening:
    name: str
    endpoints: str
    url: str
    playground: bool
    needs_key: bool
    fallback: str | None = None


@dataclass(frozen=True)
class FallbackOptions:
    url: str
    model: str | None = None
    log: Path | None = None
    audit: float = 0.0


class _Stop(BaseException):
    """A signal has asked us to end."""


OnReady = Callable[[Listening], None]


def serve(
    spec: str, host: str, port: int, device: str, on_ready: OnReady, fallback: FallbackOptions | None = None
) -> None:
    """Serve until a signal asks to stop. A `port` of 0 takes any free one."""
    if is_student(spec):
        _serve_student(spec, host, port, device, on_ready, fallback)
        return
    weights = find_weights(spec)
    if fallback:
        raise InputError(f"--fallback needs a student's threshold, and {spec} has none. Give a release of distill.")
    if isinstance(weights, ModelRef) and weights.decides:
        _serve_decisions(weights, host, port, device, on_ready)
    else:
        _serve_language(weights, host, port, device, on_ready)


def _serve_student(
    spec: str, host: str, port: int, device: str, on_ready: OnReady, fallback: FallbackOptions | None
) -> None:
    address, _ = _claim(host, port)  # Loading may take a while, so a bad address is refused first.
    big = _open_fallback(fallback, address, port) if fallback else None
    with suppress(_Stop), _stopped_by_signals():
        from alambique.serve import drop_in
        from alambique.students.loading import open_predictor
        from alambique.task.frame import Frame

        model, decider = resolve(spec), None
        frame, config = Frame.load(home_of(spec)), model.folder / "config.json"
        if config.is_file() and (model.decides or (model.reads_fields and stored_plan(model).labels)):
            from alambique.decide.model import load_decider

            decider = load_decider(model.check_model(), device)
        with open_predictor(spec, device) as predictor:
            predictor.predict(["Hello"])  # Whatever loads lazily does so now, and fails now.
            app = drop_in.build_app(drop_in.Student(model.name, predictor, frame, decider), big, _keys())
            endpoints = "/chat/completions, /completions, /predict" + (", /systemone" if decider else "")
            _run(app, host, port, model.name, endpoints, on_ready, big.fallback.url if big else None)


def _open_fallback(options: FallbackOptions, address: Address, port: int) -> "BigModel":
    if not (address.is_loopback or _keys()):
        raise InputError(
            f"anyone who can reach {address} could spend the fallback's money. Set {KEY} to ask for a key."
        )

    from alambique.serve.call_log import CallLog
    from alambique.serve.drop_in import BigModel
    from alambique.serve.fallback import Fallback

    fallback = Fallback(options.url, options.model)
    if (theirs := urlsplit(fallback.url)).port == port and theirs.hostname in LOOPBACK:
        raise InputError(f"--fallback {fallback.url} is this server's own address. Choose another --port.")
    return BigModel(fallback, CallLog(options.log, fallback.without_key) if options.log else None, options.audit)


def _serve_decisions(model: ModelRef, host: str, port: int, device: str, on_ready: OnReady) -> None:
    _claim(host, port)
    with suppress(_Stop), _stopped_by_signals():
        from alambique.decide.model import load_decider
        from alambique.serve import decisions

        app = decisions.build_app(load_decider(model, device), model.name, _keys())
        _run(app, host, port, model.name, "/systemone", on_ready)


def _run(
    app: "FastAPI", host: str, port: int, name: str, endpoints: str, on_ready: OnReady, fallback: str | None = None
) -> None:
    from alambique.serve import web

    with _listen(host, port) as listener:
        address, port = _address_of(listener)
        url = f"http://{_authority(_local(address), port)}"
        listening = Listening(name, endpoints, url, True, check_access(address), fallback)
        web.run(app, listener, lambda: on_ready(listening))


def _serve_language(weights: Path | ModelRef, host: str, port: int, device: str, on_ready: OnReady) -> None:
    program = llama_server.find_program("llama-server", "`alambique chat` works without it.")
    _claim(host, port)  # An export may take minutes, so a bad address is refused first.
    with suppress(_Stop), _stopped_by_signals():
        model = prepare(weights)
        address, port = _claim(host, port)
        needs_key = check_access(address)
        command = llama_server.server_command(program, model.file, str(address), port)
        command += ["--alias", model.name.replace(",", " "), *(["--device", "none"] if device == "cpu" else [])]
        local, prefix = _local(address), os.environ.get("LLAMA_ARG_API_PREFIX", "")
        scheme = "https" if os.environ.get("LLAMA_ARG_SSL_CERT_FILE") else "http"
        endpoints = "/chat/completions and /completions" if model.chats else "/completions (no chat template)"
        inherited = {key: os.environ[key] for key in os.environ if key not in ("LLAMA_ARG_HOST", "LLAMA_ARG_PORT")}
        # The child's stdout goes to our stderr, because our stdout is for the address.
        with llama_server.child_process(command, {"LLAMA_LOG_VERBOSITY": "1"} | inherited, STDERR) as child:
            if llama_server.wait_until_ready(child, local, port, prefix):
                playground = llama_server.http_status(local, port, f"{prefix}/") == 200
                url = f"{scheme}://{_authority(local, port)}{prefix}"
                on_ready(Listening(model.name, endpoints, url, playground, needs_key))
            # Ctrl-C reaches the child too, which then ends with 0.
            if code := child.wait():
                how = llama_server.describe_exit(code)
                raise AlambiqueError(f"llama-server {how}. LLAMA_LOG_VERBOSITY=3 makes it say more.")


def check_access(address: Address) -> bool:
    """Say whether clients need a key, and warn if they do not and may come from other machines."""
    needs_key = bool(_keys())
    if not (address.is_loopback or needs_key):
        log.warning("Anyone who can reach this machine can use the model. Set %s to ask for a key.", KEY)
    return needs_key


def _keys() -> list[str]:
    """Return the keys that clients may send. As for llama-server, commas part them, and an empty one is dropped."""
    return [key.strip() for key in os.environ.get(KEY, "").split(",") if key.strip()]


def _claim(host: str, port: int) -> tuple[Address, int]:
    """Bind and let go, since llama-server says little of why it cannot."""
    with _listen(host, port) as listener:
        return _address_of(listener)


def _address_of(listener: socket.socket) -> tuple[Address, int]:
    host, port, *_ = listener.getsockname()
    return ipaddress.ip_address(host), port


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        if number in (errno.EADDRINUSE, errno.EACCES):
            cause = "in use" if number == errno.EADDRINUSE else "not open to this user"
            raise InputError(f"port {port} of {host} is {cause}. Choose another --port, or 0 for any.") from error
        raise InputError(f"--host {host!r} is not an address of this machine. Use 127.0.0.1 or 0.0.0.0.") from error


def _local(address: Address) -> str:
    """Return the address at which this machine reaches a server that listens on `address`."""
    return ("127.0.0.1" if address.version == 4 else "::1") if address.is_unspecified else str(address)


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _stopped_by_signals() -> AbstractContextManager[None]:
    stopping = False

    def stop(*_: object) -> None:
        nonlocal stopping
        if not stopping:  # A second signal must not cut the clean-up short.
            stopping = True
            raise _Stop

    return on_stop_signals(stop)
