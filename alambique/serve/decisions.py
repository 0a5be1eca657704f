"""Serve a decision model with FastAPI: `POST /v1/systemone`, and a page to try it on."""

import asyncio
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response

from alambique.decide.portable import Decider
from alambique.serve.batching import Batcher
from alambique.serve.systemone import read_questions
from alambique.serve.web import check_key, json_response, new_app, read_body


def build_app(decider: Decider, name: str, keys: Sequence[str]) -> FastAPI:
    """Return the application. If there are `keys`, everything that reveals the model asks for one of them."""
    app = new_app("decide.html")
    described = {"id": name} | add_decisions(app, decider, name, keys)

    @app.get("/v1/models")
    async def describe(request: Request) -> Response:
        check_key(request, keys)
        return json_response({"data": [described]})

    return app


def add_decisions(app: FastAPI, decider: Decider, name: str, keys: Sequence[str]) -> dict[str, Any]:
    """Add `/v1/systemone`, and return what `/v1/models` says of the model for it."""
    batcher, head = Batcher(decider), decider.layout.head

    async def decide(request: Request) -> Response:
        check_key(request, keys)
        # Tokenising a large request takes long, and on the event loop it would hold up every other.
        questions = await asyncio.to_thread(read_questions, await read_body(request), decider.layout)
        scored = zip(questions.items(), await batcher.score(list(questions.values())), strict=True)
        answers = {key: question.answer(cosines, decider) for (key, question), cosines in scored}
        usage = {"input_tokens": sum(question.tokens for question in questions.values()), "output_tokens": 0}
        return json_response({"model": name, "usage": usage, "answers": answers})

    app.add_route("/v1/systemone", decide, ["POST"])
    return {"question": head.question, "options": head.options}
