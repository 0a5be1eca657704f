"""Run llama.cpp's llama-server as a child that does not outlive us."""

import ctypes
import errno
import http.client
import ipaddress
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass

from alambique.errors import AlambiqueError, InputError
from alambique.runs.signals import on_stop_signals
from alambique.serve.weights import Served, find_weights, prepare

KEY = "LLAMA_API_KEY"  # llama-server reads it by itself, so the key is on no command line
# llama-server answers 500 to a reply that is not UTF-8. Any text matches this; `.*` would let bytes F5 to FF through.
ANY_TEXT = r"root ::= [\x00-\uD7FF\uE000-\U0010FFFF]*"
GRACE_SECONDS = 5
PR_SET_PDEATHSIG = 1

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listening:
    model: Served
    url: str
    playground: bool
    needs_key: bool


class _Stop(BaseException):
    """A signal has asked us to end."""


def serve(spec: str, host: str, port: int, on_ready: Callable[[Listening], None]) -> None:
    """Return when a signal asks for it. `port` 0 is any free one."""
    weights = find_weights(spec)
    if not (program := shutil.which("llama-server")):
        raise InputError(
            "llama-server is not on PATH. Install llama.cpp with `conda install -c conda-forge llama.cpp`, "
            "`brew install llama.cpp` or `winget install llama.cpp`. `alambique chat` works without it."
        )
    _claim(host, port)  # before an export that may take minutes
    with suppress(_Stop), _stopped_by_signals():
        model = prepare(weights)
        address, port = _claim(host, port)
        needs_key = check_access(address)
        command = [program, "--model", str(model.file), "--alias", model.name.replace(",", " ")]
        command += ["--host", str(address), "--port", str(port), "--grammar", ANY_TEXT]
        local = ("127.0.0.1" if address.version == 4 else "::1") if address.is_unspecified else str(address)
        with _child(command) as child:
            while child.poll() is None and _status(local, port, "/health") in (None, 503):
                time.sleep(0.05)
            if child.poll() is None:
                on_ready(Listening(model, _url(local, port), _status(local, port, "/") == 200, needs_key))
            # Ctrl-C reaches the child too, which then ends with 0.
            if code := child.wait():
                how = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
                raise AlambiqueError(f"llama-server {how}. LLAMA_LOG_VERBOSITY=3 makes it say more.")


def check_access(address: Address) -> bool:
    """Whether clients need a key. Warns if they do not, and may come from other machines."""
    needs_key = bool(os.environ.get(KEY, "").strip(", "))  # it is a list, and llama-server drops empty keys
    if not (address.is_loopback or needs_key):
        log.warning("Anyone who can reach this machine can use the model. Set %s to ask for a key.", KEY)
    return needs_key


def _claim(host: str, port: int) -> tuple[Address, int]:
    """Bind and let go, since llama-server says little of why it cannot."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.create_server(address, family=family) as listener:
            return ipaddress.ip_address(address[0]), listener.getsockname()[1]
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        if number in (errno.EADDRINUSE, errno.EACCES):
            cause = "in use" if number == errno.EADDRINUSE else "not open to this user"
            raise InputError(f"port {port} of {host} is {cause}. Choose another --port, or 0 for any.") from error
        raise InputError(f"--host {host!r} is not an address of this machine. Use 127.0.0.1 or 0.0.0.0.") from error


def _url(host: str, port: int) -> str:
    scheme = "https" if os.environ.get("LLAMA_ARG_SSL_CERT_FILE") else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}{os.environ.get('LLAMA_ARG_API_PREFIX', '')}"


def _status(host: str, port: int, path: str) -> int | None:
    """None while nothing listens, and 0 for what does not answer in plain HTTP. No proxy is asked."""
    with closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
        try:
            connection.connect()
        except OSError:
            return None
        try:
            prefix = os.environ.get("LLAMA_ARG_API_PREFIX", "")
            connection.request("GET", prefix + path, headers={"Accept-Encoding": "gzip"})
            return connection.getresponse().status
        except (OSError, http.client.HTTPException):
            return 0


def _stopped_by_signals() -> AbstractContextManager[None]:
    stopping = False

    def stop(*_: object) -> None:
        nonlocal stopping
        if not stopping:  # a second signal must not cut the clean-up short
            stopping = True
            raise _Stop

    return on_stop_signals(stop)


@contextmanager
def _child(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    overruled = ("LLAMA_ARG_HOST", "LLAMA_ARG_PORT")
    environment = {"LLAMA_LOG_VERBOSITY": "1"} | {key: os.environ[key] for key in os.environ if key not in overruled}
    # Its stdout goes to our stderr: ours is for the address.
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, env=environment, preexec_fn=_tether())
    try:
        yield child
    finally:
        child.terminate()
        try:
            child.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


def _tether() -> Callable[[], None] | None:
    """What the child calls to have Linux kill it when we die, even of a SIGKILL."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()  # looked up here: after a fork, the loader may be locked

    def tether() -> None:
        prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)

    return tether
