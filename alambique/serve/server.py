"""Serve a model at the address that the user chose: a language model with llama-server, a decision model here."""

import errno
import ipaddress
import logging
import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from alambique.backends import llama_server
from alambique.errors import AlambiqueError, InputError
from alambique.models.resolve import ModelRef
from alambique.runs.signals import on_stop_signals
from alambique.serve.weights import find_weights, prepare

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


class _Stop(BaseException):
    """A signal has asked us to end."""


def serve(spec: str, host: str, port: int, device: str, on_ready: Callable[[Listening], None]) -> None:
    """Serve until a signal asks to stop. A `port` of 0 takes any free one."""
    weights = find_weights(spec)
    if isinstance(weights, ModelRef) and weights.decides:
        _serve_decisions(weights, host, port, device, on_ready)
    else:
        _serve_language(weights, host, port, device, on_ready)


def _serve_decisions(model: ModelRef, host: str, port: int, device: str, on_ready: Callable[[Listening], None]) -> None:
    _claim(host, port)  # Loading may take a while, so a bad address is refused first.
    with suppress(_Stop), _stopped_by_signals():
        from alambique.decide.model import load_decider
        from alambique.serve import decisions

        app = decisions.build_app(load_decider(model, device), model.name, _keys())
        with _listen(host, port) as listener:
            address, port = _address_of(listener)
            url = f"http://{_authority(_local(address), port)}"
            listening = Listening(model.name, "/systemone", url, True, check_access(address))
            decisions.run(app, listener, lambda: on_ready(listening))


def _serve_language(
    weights: Path | ModelRef, host: str, port: int, device: str, on_ready: Callable[[Listening], None]
) -> None:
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
