"""Run a benchmark's contenders, each in its own process, and read what they leave."""

import argparse
import asyncio
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass(frozen=True)
class Finished:
    result: dict[str, Any]  # the JSON object that it printed
    seconds: float
    peak_bytes: int


def parser(description: str | None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("--avx2", action="store_true", help="keep every contender to AVX2, as on most CI runners")
    return found


def prepare(arguments: argparse.Namespace, work: Path) -> None:
    """Give the contenders an empty cache, and say what they run on."""
    if arguments.avx2:
        os.environ.update(AVX2_ONLY)
    kernels = python(Path(__file__).with_name("cpu_kernels.py")).result
    print(f"{platform.machine()}, {os.cpu_count()} logical cores;", "; ".join(f"{k}: {v}" for k, v in kernels.items()))
    os.environ["ALAMBIQUE_CACHE"] = str(work / "cache")


def python(*arguments: object, folder: Path | None = None) -> Finished:
    started = time.monotonic()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    result = json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("{")))
    return Finished(result, time.monotonic() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def alambique(*arguments: object, settings: dict[str, object] | None = None, checkout: Path | None = None) -> Finished:
    """Run a command. With `checkout`, it runs that folder's code, from there, so paths must be absolute."""
    pairs = [word for key, value in (settings or {}).items() for word in ("--set", f"{key}={value}")]
    return python("-m", "alambique", *arguments, *pairs, "--json", folder=checkout)


@contextmanager
def serving(model: object, *flags: object) -> Iterator[tuple[int, int]]:
    """Run `alambique serve`, and yield its port and its process's id once it is ready."""
    command = [sys.executable, "-m", "alambique", "serve", *map(str, (model, "--port", 0, *flags))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        assert process.stdout
        try:
            addresses = filter(None, (re.search(r":(\d+)/v1", line) for line in process.stdout))
            yield int(next(addresses)[1]), process.pid
        finally:
            process.terminate()


def read_log(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "log.jsonl").read_text("utf-8").splitlines()]


def tokens_per_second(run: Path) -> float:
    """Return the speed of the median whole step, from one log line to the next. That leaves out the first step."""
    log = read_log(run)
    return median((b["tokens"] - a["tokens"]) / (b["seconds"] - a["seconds"]) for a, b in pairwise(log))


def bits_per_byte(model: Path, text: object) -> float:
    return alambique("eval", model, "--text", text).result["results"][0]["bpb"]


async def post_all(port: int, path: str, bodies: list[bytes], clients: int) -> dict[int, tuple[bytes, float]]:
    """Return the content and the seconds of each successful reply. An HTTP library would take much of the cores."""
    waiting, replies = enumerate(bodies), {}

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number, body in waiting:
            started = time.perf_counter()
            writer.write(
                f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
            )
            head = await reader.readuntil(b"\r\n\r\n")
            content = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            if head.startswith(b"HTTP/1.1 200"):
                replies[number] = content, time.perf_counter() - started
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return replies
