"""Run an application on a free port of loopback, and stand in for a student and for a big model."""

import json
import socket
import threading
from contextlib import contextmanager

import httpx2
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from alambique.runtime.prediction import Prediction
from tests.logs import completion


@contextmanager
def running(app):
    """Yield an HTTP client for the application."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx2.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(30)


class Knows:
    """A student that is sure of the answers that it was given, and guesses the first of them otherwise."""

    def __init__(self, answers):
        self.answers, self.read = answers, []

    def predict(self, inputs):
        self.read += inputs
        if any(len(text) > 100 for text in inputs):
            raise ValueError("it takes over 100 characters")
        guess = Prediction(next(iter(self.answers.values())), 0.25)
        return [Prediction(self.answers[text], 0.99, True) if text in self.answers else guess for text in inputs]


class BigModel:
    """Answers "delivery", or with `reply` if that is set, and keeps each request's headers and bytes."""

    def __init__(self):
        self.app, self.got, self.reply = FastAPI(), [], None

        @self.app.post("/v1/chat/completions")
        async def answer(request: Request):
            self.got.append((request.headers, await request.body()))
            if self.reply is not None:
                return self.reply
            if (await request.json()).get("stream"):
                return streamed([{"role": "assistant", "content": "deli"}, {"content": "very"}])
            return Response(json.dumps(completion("delivery")), media_type="application/json")


def streamed(deltas, reason="stop", breaks=False):
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": reason}]
    head = completion("") | {"object": "chat.completion.chunk"}
    events = [f"data: {json.dumps(head | {'choices': [{'index': 0} | choice]})}\n\n" for choice in choices]

    async def pieces():
        text = events[0] if breaks else "".join(events) + "data: [DONE]\n\n"
        for start in range(0, len(text), 50):  # A network cuts a stream anywhere.
            yield text[start : start + 50]
        if breaks:
            raise ConnectionError

    return StreamingResponse(pieces(), media_type="text/event-stream")
