"""Write a student's answer as OpenAI's API would, whole or as a stream, and read the big model's streams."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from fastapi import Response
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from pydantic_core import to_json

from alambique.data.rows.logs import MARK
from alambique.runtime.prediction import Prediction
from alambique.serve.routing import tools_of
from alambique.serve.web import json_response
from alambique.task.calls import calls_in
from alambique.task.frame import Frame

NO_USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}  # No token was paid for.
EVENT_STREAM = "text/event-stream"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def chat_reply(body: dict[str, Any], frame: Frame, name: str, prediction: Prediction, sure: bool) -> Response:
    message, reason = _message(body, frame, prediction.value)
    head = _head("chat.completion", name, prediction, sure)
    if not body.get("stream"):
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reason}
        return json_response(head | {"choices": [choice], "usage": NO_USAGE})
    if "tool_calls" in message:
        message["tool_calls"] = [{"index": index} | call for index, call in enumerate(message["tool_calls"])]
    choices: list[dict[str, Any]] = [{"delta": message, "finish_reason": None}, {"delta": {}, "finish_reason": reason}]
    return _stream(body, head | {"object": "chat.completion.chunk"}, choices)


def text_reply(body: dict[str, Any], name: str, prediction: Prediction) -> Response:
    head = _head("text_completion", name, prediction, prediction.sure)
    choice = {"index": 0, "text": as_text(prediction.value), "logprobs": None, "finish_reason": "stop"}
    if body.get("stream"):
        return _stream(body, head, [choice])
    return json_response(head | {"choices": [choice], "usage": NO_USAGE})


def _head(kind: str, name: str, prediction: Prediction, sure: bool) -> dict[str, Any]:
    """The id and the model's name show a student's reply in any log, so that it never comes back as a label."""
    mark = {"answered_by": "student", "confidence": round(float(prediction.confidence), 6), "sure": bool(sure)}
    identity = {"id": f"chatcmpl-{MARK}{uuid.uuid4().hex[:20]}", "model": f"{MARK}/{name}"}
    return identity | {"object": kind, "created": int(time.time()), MARK: mark}


def _message(body: dict[str, Any], frame: Frame, value: Any) -> tuple[dict[str, Any], str]:
    """Return the assistant's message, in the form that the log's replies had, and its finish reason."""
    calls = calls_in(value) if frame.replies == "calls" and tools_of(body) else None
    if not calls:
        text = as_text(value) if calls is None else frame.no_call or ""
        fenced = frame.replies == "fenced" and not body.get("response_format")
        return {"role": "assistant", "content": f"```json\n{text}\n```" if fenced else text}, "stop"
    functions = [{"name": call["name"], "arguments": as_text(call["arguments"])} for call in calls]
    if not body.get("tools"):
        return {"role": "assistant", "content": None, "function_call": functions[0]}, "function_call"
    made = [{"id": f"call_{MARK}{uuid.uuid4().hex[:20]}", "type": "function", "function": each} for each in functions]
    # OpenAI's API ends with "stop" when the request named the tool.
    reason = "stop" if isinstance(body.get("tool_choice"), dict) else "tool_calls"
    return {"role": "assistant", "content": None, "tool_calls": made}, reason


def _stream(body: dict[str, Any], head: dict[str, Any], choices: list[dict[str, Any]]) -> Response:
    chunks = [head | {"choices": [{"index": 0} | choice]} for choice in choices]
    if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
        chunks.append(head | {"choices": [], "usage": NO_USAGE})
    return Response(b"".join(map(event, chunks)) + b"data: [DONE]\n\n", media_type=EVENT_STREAM)


def event(value: Any) -> bytes:
    return b"data: " + to_json(value, inf_nan_mode="null") + b"\n\n"


def completion_in(content: bytes, streamed: bool) -> dict[str, Any] | None:
    """Return the completion that a reply's bytes hold, or None if they hold no whole one."""
    try:
        found = _joined(content) if streamed else json.loads(content)
        choice = found["choices"][0]
        return found if isinstance(choice["message"], dict) and (choice.get("finish_reason") or not streamed) else None
    except Exception:  # The client's accumulator does not check what it is given, so a strange chunk fails anywhere.
        return None


def _joined(content: bytes) -> dict[str, Any]:
    state = ChatCompletionStreamState()
    for chunk in _chunks(content):
        if chunk.get("error"):
            return {}
        if chunk.get("choices"):  # Azure's first chunk has none, and lacks the other fields too.
            state.handle_chunk(ChatCompletionChunk.construct(**chunk))
    return state.current_completion_snapshot.to_dict(mode="json", warnings=False)


def _chunks(content: bytes) -> Iterator[dict[str, Any]]:
    for line in content.splitlines():
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield json.loads(data)
