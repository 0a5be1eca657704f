"""Serve a student in the place of the API that it learned from, with the big model behind it for the rest."""

import asyncio
import json
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from fastapi import FastAPI, Request, Response

from alambique.data.rows.cells import clean
from alambique.data.rows.logs import MARK, Unusable, reply_in
from alambique.decide.portable import Decider
from alambique.runtime.prediction import Prediction, Predictor
from alambique.serve import web
from alambique.serve.call_log import CallLog
from alambique.serve.decisions import add_decisions
from alambique.serve.fallback import Fallback
from alambique.serve.metrics import Metrics
from alambique.serve.replies import as_text, chat_reply, completion_in, text_reply
from alambique.serve.routing import Routed, parse_body, route
from alambique.serve.web import MAX_BODY_BYTES, BadRequest, json_response, read_body
from alambique.task.calls import spell_calls
from alambique.task.fields import parse_structure
from alambique.task.frame import Frame

MAX_FORWARDED_BYTES = 50 << 20  # A request for the big model may hold images.
MAX_AUDITS = 64  # While this many wait for the fallback, further ones are skipped.
STUDENT_THREADS = 16


@dataclass(frozen=True)
class Student:
    name: str
    predictor: Predictor  # It is called from several threads at once.
    frame: Frame
    decider: Decider | None = None


@dataclass(frozen=True)
class BigModel:
    fallback: Fallback
    log: CallLog | None = None
    audit: float = 0.0


class Chat:
    """Answers `/v1/chat/completions`."""

    def __init__(self, student: Student, big: BigModel | None) -> None:
        self._student, self._big, self.metrics = student, big, Metrics()
        self._threads, self._audits = ThreadPoolExecutor(STUDENT_THREADS), set[asyncio.Task[None]]()

    async def answer(self, request: Request) -> Response:
        content = await read_body(request, MAX_FORWARDED_BYTES if self._big else MAX_BODY_BYTES)
        student, big, started = self._student, self._big, time.perf_counter()
        routed = Routed({}, "too_long")
        if len(content) <= MAX_BODY_BYTES:
            loop = asyncio.get_running_loop()
            routed = await loop.run_in_executor(self._threads, route, content, student.frame, student.predictor)
        answered_by = "nobody"
        try:
            if big and routed.reason != "sure":
                response = await self._forward(big, content, routed)
                answered_by = "fallback" if response.status_code < 400 else answered_by
                return response
            if routed.prediction is None:
                raise BadRequest(routed.problem, 500 if routed.reason == "student_failed" else 400)
            if big and random.random() < big.audit:
                self._start_audit(big, routed)
            answered_by = "student"
            return chat_reply(routed.body, student.frame, student.name, routed.prediction, routed.reason != "unsure")
        finally:
            self.metrics.count_request(answered_by, routed.reason, time.perf_counter() - started)

    async def _forward(self, big: BigModel, content: bytes, routed: Routed) -> Response:
        async def keep(reply: bytes, streamed: bool) -> None:
            if big.log and routed.body:
                await asyncio.to_thread(_keep, big, routed, reply, streamed)

        return await big.fallback.answer(content, _mark(routed), keep)

    def _start_audit(self, big: BigModel, routed: Routed) -> None:
        if len(self._audits) >= MAX_AUDITS:
            self.metrics.count_audit("skipped")
            return
        self._audits.add(task := asyncio.create_task(self._audit(big, routed)))
        task.add_done_callback(self._audits.discard)

    async def _audit(self, big: BigModel, routed: Routed) -> None:
        """Ask the big model too, after the client has its answer."""
        outcome = "failed"

        async def compare(reply: bytes, streamed: bool) -> None:
            nonlocal outcome
            completion = await asyncio.to_thread(_keep, big, routed, reply, streamed)
            outcome = "agreed" if _agrees(self._student.frame, routed.prediction, completion) else "differed"

        whole = {key: value for key, value in routed.body.items() if key not in ("stream", "stream_options")}
        with suppress(BadRequest, Unusable):
            await big.fallback.answer(json.dumps(whole).encode(), {}, compare)
        self.metrics.count_audit(outcome)


def _mark(routed: Routed) -> dict[str, Any]:
    confidence = round(float(routed.prediction.confidence), 6) if routed.prediction else None
    return {"answered_by": "fallback", "confidence": confidence}


def _keep(big: BigModel, routed: Routed, reply: bytes, streamed: bool) -> dict[str, Any] | None:
    """Return the completion in a reply of the big model, after logging it."""
    if (completion := completion_in(reply, streamed)) and big.log:
        big.log.add(routed.body, completion, _mark(routed) | {"reason": routed.reason})
    return completion


def _agrees(frame: Frame, prediction: Prediction | None, completion: dict[str, Any] | None) -> bool:
    assert prediction is not None
    reply = reply_in(completion)
    theirs = frame.read_reply(spell_calls(reply["tool_calls"]) if "tool_calls" in reply else reply["content"])
    if isinstance(prediction.value, dict | list):
        return bool(parse_structure(theirs) == prediction.value)
    return theirs.casefold().rstrip(".") == as_text(prediction.value).strip().casefold().rstrip(".")


def build_app(student: Student, big: BigModel | None, keys: Sequence[str]) -> FastAPI:
    """Return the application. If there are `keys`, everything but the page and `/health` asks for one of them."""
    app, chat = web.new_app("student.html"), Chat(student, big)
    described = {"id": student.name, "object": "model", "created": int(time.time()), "owned_by": MARK}
    if student.decider:
        described |= add_decisions(app, student.decider, student.name, keys)
        web.add_page(app, "/decide", "decide.html")

    def admit(request: Request) -> None:
        web.check_key(request, keys)
        if big and not keys:
            web.check_origin(request)

    async def predicted(request: Request, field: str) -> tuple[dict[str, Any], str, Prediction]:
        admit(request)
        return await asyncio.to_thread(_predict_text, student, await read_body(request), field)

    async def chat_completions(request: Request) -> Response:
        admit(request)
        return await chat.answer(request)

    async def completions(request: Request) -> Response:
        body, _, prediction = await predicted(request, "prompt")
        return text_reply(body, student.name, prediction)

    async def predict(request: Request) -> Response:
        _, text, prediction = await predicted(request, "input")
        return json_response({"input": text} | asdict(prediction))

    async def models(request: Request) -> Response:
        admit(request)
        return json_response({"object": "list", "data": [described]})

    async def metrics(request: Request) -> Response:
        admit(request)
        return chat.metrics.page()

    for root in ("/v1", ""):  # llama-server takes both.
        app.add_route(f"{root}/chat/completions", chat_completions, ["POST"])
        app.add_route(f"{root}/models", models)
    app.add_route("/v1/completions", completions, ["POST"])
    app.add_route("/v1/predict", predict, ["POST"])
    app.add_route("/metrics", metrics)
    return app


def _predict_text(student: Student, content: bytes, field: str) -> tuple[dict[str, Any], str, Prediction]:
    """Return a request's body, the student's input in its `field`, and the student's answer."""
    body = parse_body(content)
    try:
        if not (text := clean(body.get(field), field).strip()):
            raise ValueError(f'"{field}" is empty.')
        text = student.frame.read_text(text)
        return body, text, student.predictor.predict([text])[0]
    except ValueError as error:
        raise BadRequest(str(error), 400) from None
