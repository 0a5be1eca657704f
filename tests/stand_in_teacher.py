"""An OpenAI-compatible server on the loopback address, which answers a toy task and fails when it is told to."""

import json
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.corpora import PLACES, SUBJECTS, sentence


def sentences(count, seed=0):
    rng, found = random.Random(seed), {}
    while len(found) < count:
        found[sentence(rng)] = None
    return list(found)


def extracted(text):
    """Return the right answer to a sentence of `tests.corpora`."""
    who, where = (next(part for part in parts if part in text) for parts in (SUBJECTS, PLACES))
    return json.dumps({"quem": who, "onde": where}, ensure_ascii=False)


def answered(texts):
    return [{"prompt": text, "completion": extracted(text)} for text in texts]


def reply(content, finish="stop", tokens=(10, 3), body=None, **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish}
    usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}
    return 200, {"choices": [choice], "usage": usage, **(body or {})}


def failure(status, message="busy", **more):
    return status, {"error": {"message": message, **more}}


def right(text, *_):
    """Answer a sentence rightly, and greet back to anything else."""
    return reply(extracted(text) if any(who in text for who in SUBJECTS) else "Olá!")


def cutting_prompts(context, body=None):
    """Behave as Ollama does: drop old messages and then words to fit the context, and say so only in `usage`."""

    def behave(text, _, request):
        sizes = [(message["role"], len(message["content"].split())) for message in request["messages"]]
        kept = [size for role, size in sizes if role == "system"]
        spoken = [size for role, size in sizes if role != "system"]
        while len(spoken) > 1 and sum(kept + spoken) > context:
            spoken.pop(0)
        return reply(extracted(text), tokens=(min(sum(kept + spoken), context), 3), body=body)

    return behave


def reasoning(needs, switch=None):
    """Reason for `needs` tokens before answering, unless the request has the field `switch`."""

    def behave(text, _, request):
        if switch in request:
            return right(text)
        if (room := request["max_tokens"]) < needs:
            return reply("", "length", (10, room), reasoning_content="Hm, " * 9)
        return reply(extracted(text), tokens=(10, needs), reasoning_content="Hm.")

    return behave


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        page = self.server.pages.get(self.path)
        self._send(*((200, page) if page else failure(404)))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = request["messages"][-1]["content"]
        with self.server.lock:
            self.server.requests.append(request)
            self.server.keys.add(self.headers["Authorization"])
            attempt = self.server.asked().count(text)
            self.server.flying += 1
            self.server.most_flying = max(self.server.most_flying, self.server.flying)
        try:
            outcome = self.server.behave(text, attempt, request)
        finally:
            with self.server.lock:
                self.server.flying -= 1
        self._send(*outcome)

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for header in (headers or {}).items():
            self.send_header(*header)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def asked(self):
        return [request["messages"][-1]["content"] for request in self.requests]

    def handle_error(self, *_):
        """Say nothing of a client that was killed."""


@contextmanager
def stand_in_teacher():
    """Yield a server whose `behave(text, attempt, request)` returns a status, a body and any headers."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.lock, server.requests, server.keys = threading.Lock(), [], set()
        server.behave = right
        server.pages, server.flying, server.most_flying = {"/v1/models": {"data": [{"id": "grande"}]}}, 0, 0
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
