"""Decide who answers a chat request: the student, if it is of its task and it is sure, or else the big model."""

import json
import logging
from dataclasses import dataclass
from typing import Any, Literal

from alambique.data.rows.messages import read_messages
from alambique.runtime.prediction import Prediction, Predictor
from alambique.serve.web import BadRequest
from alambique.task.calls import Asked, calls_in, schema_in
from alambique.task.frame import Frame, OtherTask, depends_on_today

Reason = Literal["sure", "unsure", "needs_text", "too_long", "other_task", "student_failed"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Routed:
    body: dict[str, Any]
    reason: Reason
    prediction: Prediction | None = None  # Without one, the student must not answer, and `problem` says why.
    problem: str = ""


def parse_body(content: bytes) -> dict[str, Any]:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"the body is not JSON in UTF-8 ({error!s:.100}).", 400) from None
    if not isinstance(body, dict):
        raise BadRequest("the body is not a JSON object.", 400)
    return body


def tools_of(body: dict[str, Any]) -> Any:
    return body.get("tools") or body.get("functions") or None


def route(content: bytes, frame: Frame, predictor: Predictor) -> Routed:
    """Read a request's body and run the student on it. This takes a while, so it belongs in a thread."""
    body = parse_body(content)
    if not (isinstance(body.get("messages"), list) and body["messages"]):
        raise BadRequest('"messages" must be a list of {"role": …, "content": …}.', 400)
    try:
        asked = _asked(body)
        text = frame.read_request(asked, tools_of(body))
        (prediction,) = predictor.predict([text])
        _check_answer(body, frame, prediction.value)
    except OtherTask as cause:
        return Routed(body, "other_task", problem=f"the request is not of the student's task: {cause}.")
    except ValueError as cause:
        return Routed(body, "too_long", problem=f"the student cannot read the request: {str(cause).rstrip('.')}.")
    except Exception:
        log.exception("The student failed on a request.")
        return Routed(body, "student_failed", problem="the student failed. The server's messages say why.")
    if not prediction.sure or depends_on_today(asked, text, json.dumps(prediction.value, ensure_ascii=False)):
        return Routed(body, "unsure", prediction)
    if frame.replies == "calls" and prediction.value == [] and frame.no_call is None and tools_of(body):
        return Routed(body, "needs_text", prediction)  # The app shows what the model says instead of a call.
    return Routed(body, "sure", prediction)


def _asked(body: dict[str, Any]) -> Asked:
    if body.get("n") not in (None, 1) or body.get("logprobs") or body.get("audio"):
        raise OtherTask("it asks for several choices, logprobs or audio")
    try:
        asked = Asked.of(read_messages(body["messages"]), tools_of(body), body.get("response_format"))
    except (ValueError, RecursionError):
        raise OtherTask("its messages are not all text") from None
    if not (asked.turns and asked.turns[-1]["content"]):
        raise OtherTask("its last message is empty")
    return asked


def _check_answer(body: dict[str, Any], frame: Frame, value: Any) -> None:
    """Refuse an answer that the request rules out, since the app relies on what it asked for."""
    wanted = body.get("response_format")
    if frame.replies == "calls" and tools_of(body):
        if not _calls_fit(body, calls_in(value)):
            raise OtherTask("its tools or its tool_choice rule out the student's answer")
    elif tools_of(body) and not _calls_fit(body, []):
        raise OtherTask("it requires a tool call")
    elif isinstance(wanted, dict) and wanted.get("type") != "text" and not _json_fits(schema_in(wanted) or {}, value):
        raise OtherTask("its response_format rules out the student's answer")


def _calls_fit(body: dict[str, Any], calls: list[dict[str, Any]] | None) -> bool:
    choice, offered = body.get("tool_choice") or body.get("function_call") or "auto", tools_of(body)
    if calls is None or (len(calls) > 1 and (body.get("parallel_tool_calls") is False or not body.get("tools"))):
        return False
    called = [call["name"] for call in calls]
    if isinstance(choice, dict):
        return called == [_name(choice)]
    names = list(map(_name, offered)) if isinstance(offered, list) else []
    return choice in ("auto", "required" if calls else "none") and all(name in names for name in called)


def _name(tool: Any) -> Any:
    inner = tool.get("function", tool) if isinstance(tool, dict) else None
    return inner.get("name") if isinstance(inner, dict) else None


def _json_fits(schema: dict[str, Any], value: Any) -> bool:
    """Compare an answer's own keys with a schema's, which tells another task's schema from this one's."""
    if not isinstance(value, dict):
        return isinstance(value, list) and schema.get("type") != "object"
    required, known = schema.get("required"), schema.get("properties")
    has_required = not isinstance(required, list) or all(isinstance(key, str) and key in value for key in required)
    return has_required and (not isinstance(known, dict) or value.keys() <= known.keys())
