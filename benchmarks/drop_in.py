"""Distil a log of tool calls, serve the student before a fallback, and measure it through the openai client.

    python benchmarks/drop_in.py --train TRAIN.jsonl.gz --test TEST.jsonl [--minutes 2] [--accuracy 0.95]

Rows have a `prompt` and, as `completion`, JSON with an `intent` and `slots`, as hwu64's and snips's do. Each intent
becomes a tool, under a system prompt of 2,500 characters. The fallback is a stand-in that knows the answers. The
targets are 96% right with 45% by the student on hwu64, and 98% with 85% on snips, at an --accuracy that suits each;
then 3 ms over the model's own time at the median, and no failure in 10,000 requests from 32 clients. The
clients and the stand-in share the server's cores.
"""

import asyncio
import gzip
import json
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import harness
import openai

from alambique.students.loading import open_predictor

RULE = "Rule {}: call the one tool that fits, and copy each value exactly as the customer wrote it. "
SYSTEM = ("You are the back end of a voice assistant. " + "".join(map(RULE.format, range(1, 40))))[:2500]
TIMED_REQUESTS = 500

Call = dict[str, Any]


def read_calls(path: Path) -> dict[str, Call]:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    calls = {}
    for row in map(json.loads, content.splitlines()):
        answer, values = json.loads(row["completion"]), defaultdict(list)
        slots = answer["slots"]
        for name, value in slots.items() if isinstance(slots, dict) else ((s["name"], s["value"]) for s in slots):
            values[name].append(value)
        arguments = {name: found[0] if len(found) == 1 else found for name, found in values.items()}
        calls[row["prompt"].strip()] = {"name": answer["intent"], "arguments": arguments}
    return calls


def tools_for(calls: list[Call]) -> list[dict[str, Any]]:
    properties = defaultdict(dict)
    for call in calls:
        properties[call["name"]] |= {name: {"type": "string"} for name in call["arguments"]}
    return [
        {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": own}}}
        for name, own in properties.items()
    ]


def request(text: str, tools: list[dict[str, Any]]) -> dict[str, Any]:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
    return {"model": "big", "messages": messages, "tools": tools}


def response(call: Call) -> dict[str, Any]:
    made = {"id": "call_1", "type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
    message = {"role": "assistant", "content": None, "tool_calls": [made]}
    return {"id": "1", "model": "big", "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]}


def write_log(path: Path, calls: dict[str, Call], tools: list[dict[str, Any]]) -> Path:
    rows = ({"request": request(text, tools), "response": response(call)} for text, call in calls.items())
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


@contextmanager
def serving(release: Path, answers: dict[str, Call], *flags: str) -> Iterator[int]:
    """Yield the port of `serve`, whose fallback gives the `answers`."""

    class Knowing(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            content = json.dumps(response(answers[body["messages"][-1]["content"]])).encode()
            self.send_response_only(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Knowing) as big:
        big.socket.listen(128)
        threading.Thread(target=big.serve_forever, daemon=True).start()
        fallback = f"http://127.0.0.1:{big.server_port}/v1"
        try:
            with harness.serving(release, "--fallback", fallback, *flags) as (port, _):
                yield port
        finally:
            big.shutdown()


def score(port: int, test: dict[str, Call], tools: list[dict[str, Any]]) -> list[str]:
    """Print the accuracy and the coverage, and return the texts that the student answered."""
    client, right, own = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none"), 0, []
    for text, expected in test.items():
        # The client would take longer to check the tools than the server does to answer.
        reply = client.chat.completions.create(**request(text, []), extra_body={"tools": tools})
        made = [call.function for call in reply.choices[0].message.tool_calls or ()]
        right += [{"name": call.name, "arguments": json.loads(call.arguments)} for call in made] == [expected]
        own += [text] if reply.alambique["answered_by"] == "student" else []
    print(f"of {len(test):,} requests, {right / len(test):.1%} right, {len(own) / len(test):.1%} by the student")
    return own


def seconds_through(port: int, bodies: list[bytes], clients: int) -> list[float]:
    """Return the time of each request that succeeded."""
    replies = asyncio.run(harness.post_all(port, "/v1/chat/completions", bodies, clients))
    return [seconds for _, seconds in replies.values()]


def own_seconds(release: Path, texts: list[str]) -> float:
    spent = []
    with open_predictor(str(release), "auto") as predictor:
        for text in texts:
            started = time.perf_counter()
            predictor.predict([text])
            spent.append(time.perf_counter() - started)
    return median(spent)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--accuracy", type=float, default=0.95, help="what the student's own answers must reach")
    parser.add_argument("--release", type=Path, help="a student of this log, instead of a new one")
    parser.add_argument("--requests", type=int, default=10_000, help="under load; 0 leaves out all timing")
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    train, test = read_calls(arguments.train), read_calls(arguments.test)
    tools = tools_for(list(train.values()))
    with tempfile.TemporaryDirectory() as folder:
        work, release = Path(folder), arguments.release
        harness.prepare(arguments, work)
        if release is None:
            log = write_log(work / "calls.jsonl", train, tools)
            job = "--data", log, "--out", work / "job", "--minutes", arguments.minutes, "--accuracy", arguments.accuracy
            print(f"distill took {harness.alambique('distill', *job).seconds:.0f} s on {len(train):,} calls")
            release = work / "job" / "release"
        with serving(release, test) as port:
            own = list(islice(cycle(score(port, test, tools)), TIMED_REQUESTS))
            if not arguments.requests:
                return
            if own:
                served = median(seconds_through(port, [json.dumps(request(text, tools)).encode() for text in own], 1))
                alone = own_seconds(release, own)
                print(f"at the median, a request takes {1e3 * served:.1f} ms, and the model alone {1e3 * alone:.1f}")
            bodies = [json.dumps(request(text, tools)).encode() for text in test]
            started = time.perf_counter()
            done = len(seconds_through(port, list(islice(cycle(bodies), arguments.requests)), arguments.clients))
            rate = arguments.requests / (time.perf_counter() - started)
    print(f"{arguments.requests - done} of {arguments.requests:,} requests failed, at {rate:.0f} a second")


if __name__ == "__main__":
    main()
