"""Run llama.cpp's llama-server as a child process that does not outlive this one."""

import ctypes
import http.client
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

from alambique.data.tokens.chat import PAIR_MARK
from alambique.errors import AlambiqueError, InputError
from alambique.models.checking import check_released_file

# llama-server answers 500 to a reply that is not UTF-8. Any text matches this; `.*` would let bytes F5 to FF through.
ANY_TEXT = r"root ::= [\x00-\uD7FF\uE000-\U0010FFFF]*"
HEADER_BYTES = 32 << 20  # The metadata of the largest vocabularies takes half of this.
LOOPBACK = "127.0.0.1"
GRACE_SECONDS = 5
PR_SET_PDEATHSIG = 1


@contextmanager
def llama_server(gguf: Path, slots: int = 1, context: int | None = None, options: Sequence[str] = ()) -> Iterator[str]:
    """Serve `gguf` on a free loopback port, and yield the base URL once the model is loaded.

    `context` is the number of tokens in each slot; without it, each slot holds the model's whole context.
    `options` are further arguments for llama-server.
    """
    program = find_program("llama-server")
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    command = server_command(program, check_gguf(gguf), LOOPBACK, port)
    command += ["--parallel", str(slots), "--cache-ram", "0", "--no-warmup", "--no-webui", *options]
    # Without a size, slots would divide one context among themselves. A unified cache lets each use all of it.
    command += ["--ctx-size", str(context * slots), "--no-kv-unified"] if context else ["--kv-unified"]
    with tempfile.TemporaryFile() as output, child_process(command, quiet_environment(), output) as child:
        if not wait_until_ready(child, LOOPBACK, port):
            output.seek(0)
            said = "\n".join(output.read().decode(errors="replace").strip().splitlines()[:5])
            raise AlambiqueError(f"llama-server {describe_exit(child.wait())} while loading {gguf}:\n{said}")
        yield f"http://{LOOPBACK}:{port}"


def post_json(url: str, path: str, body: object) -> Any:
    """Send `body` to the server that `llama_server` started at `url`, and return its answer. No proxy is used."""
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        try:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise AlambiqueError(f"llama-server stopped answering ({error}).") from error
    if response.status != 200:
        raise AlambiqueError(f"llama-server answered {response.status}: {answer.decode(errors='replace'):.500}")
    return json.loads(answer)


def find_program(name: str, alternative: str = "") -> str:
    """Return the path of one of llama.cpp's programs, or raise an error that says how to install it."""
    if not (program := shutil.which(name)):
        raise InputError(
            f"{name} is not on PATH. Install llama.cpp with `conda install -c conda-forge llama.cpp`, "
            f"`brew install llama.cpp` or `winget install llama.cpp`. {alternative}".strip()
        )
    return program


def quiet_environment() -> dict[str, str]:
    """Return this process's environment without the user's llama.cpp settings, such as a key or a URL prefix."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return environment | {"LLAMA_LOG_VERBOSITY": "1"} | ({"LLAMA_ARG_THREADS": threads} if threads.isdecimal() else {})


def server_command(program: str, gguf: Path, host: str, port: int) -> list[str]:
    return [program, "--model", str(gguf), "--host", host, "--port", str(port), "--grammar", ANY_TEXT]


def wait_until_ready(child: subprocess.Popen[bytes], host: str, port: int, prefix: str = "") -> bool:
    """Return True once the server has loaded its model, or False if it ends first."""
    while child.poll() is None and http_status(host, port, f"{prefix}/health") in (None, 503):
        time.sleep(0.05)
    return child.poll() is None


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"


def http_status(host: str, port: int, path: str) -> int | None:
    """Return the status of a GET, None if nothing listens, or 0 if the answer is not plain HTTP. No proxy is used."""
    with closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
        try:
            connection.connect()
        except OSError:
            return None
        try:
            connection.request("GET", path, headers={"Accept-Encoding": "gzip"})
            return connection.getresponse().status
        except (OSError, http.client.HTTPException):
            return 0


@contextmanager
def child_process(
    command: list[str], environment: Mapping[str, str], output: IO[bytes] | int
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` with both of its streams going to `output`, and stop it when the block ends."""
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, preexec_fn=_die_with_parent()
    )
    try:
        yield child
    finally:
        child.terminate()
        try:
            child.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


def _die_with_parent() -> Callable[[], None] | None:
    """Return the function that a child calls so that Linux kills it when we die, even of a SIGKILL."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()  # After a fork, the dynamic loader may be locked.

    def ask_kernel() -> None:
        prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)

    return ask_kernel


def names_gguf(spec: str) -> bool:
    return spec.lower().endswith(".gguf") and not os.path.isdir(spec)


def check_gguf(path: Path) -> Path:
    """Return `path` if it is the GGUF of a whole model, and raise InputError otherwise."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    check_released_file(path)
    if not _header(path).startswith(b"GGUF"):
        raise InputError(f"{path} is not a GGUF file. Name one, or the folder of a run, a release or a model.")
    if is_gguf_adapter(path):
        raise InputError(f"{path} is an adapter, without its base. Name the adapter's run, which is then merged.")
    return path


def is_gguf_adapter(path: Path) -> bool:
    return _has_key(path, "adapter.type")


def has_chat_template(path: Path) -> bool:
    return _has_key(path, "tokenizer.chat_template")


def takes_conversations(path: Path) -> bool:
    """Say whether a GGUF has a template for conversations, rather than none or one that passes a prompt on."""
    return has_chat_template(path) and PAIR_MARK.encode() not in _header(path)


def _has_key(path: Path, key: str) -> bool:
    """Search the header as bytes, because gguf's reader first makes an array of every token, which takes seconds."""
    return struct.pack("<Q", len(key)) + key.encode() in _header(path)


def _header(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(HEADER_BYTES)
