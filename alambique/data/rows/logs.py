"""Read logs of calls to a chat API as conversations, without their envelopes and without the calls that failed.

A log holds `{"request", "response"}` pairs, OpenAI's Batch files, LiteLLM's payloads or spend logs, or Langfuse's
observations.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from alambique.data.files.data_file import row_error
from alambique.data.files.header import field_key
from alambique.data.rows.cells import structure
from alambique.data.rows.messages import Message, read_messages
from alambique.data.rows.source import Row
from alambique.data.rows.tools import share_tools
from alambique.errors import InputError

MARK = "alambique"  # `serve` adds this key to its replies and to its log, and puts it in the student's ids and name.
ENVELOPE_KEYS = frozenset(("request", "response", "custom_id", "output"))
CENSORED = ("redacted-by-litellm", "litellm_truncated")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call:
    row: Row
    request: Any  # It is None for a Batch result, which its `batch_id` ties to a request.
    response: Any
    failed: bool = False
    batch_id: str | None = None


class Unusable(ValueError):
    """A call has nothing to learn from. The message completes "left out, as ..."."""


def call_in(row: Row) -> Call | None:
    """Return the call that a row of a log records, or None for any other row."""
    if ENVELOPE_KEYS.isdisjoint(row.fields) or (row.named and row.header.present(row.named)):
        return None
    if call := _unwrap(row, row.fields):
        share_tools(call.request)  # It may have been a cell of JSON text.
        row.usage.roles.update((name, field_key(name)) for name in row.fields)  # No column is reported as unused.
        row.usage.own_form = MARK in row.fields
    return call


def _unwrap(row: Row, fields: dict[str, Any]) -> Call | None:
    response = structure(fields.get("response"))
    if "custom_id" in fields and _has(body := structure(fields.get("body")), "model", "messages"):
        return Call(row, body, None, batch_id=str(fields["custom_id"]))
    if "custom_id" in fields and (_has(response, "status_code") or _has(fields.get("error"), "code", "message")):
        return Call(row, None, response, bool(fields.get("error")), str(fields["custom_id"]))
    failed = fields.get("status") in ("failure", "error") or fields.get("level") == "ERROR" or bool(fields.get("error"))
    for key in ("request", "proxy_server_request"):
        if _has(request := _body(structure(fields.get(key))), "messages", "model"):
            return Call(row, request, response, failed)
    if "messages" in fields and ("call_type" in fields or _has(response, "choices", "error")):
        settings = structure(fields.get("model_parameters"))
        return Call(row, (settings if isinstance(settings, dict) else {}) | fields, response, failed)
    if "input" in fields and "output" in fields:
        is_observation = "type" in fields and _has(fields, "traceId", "trace_id")
        if is_observation and fields["type"] != "GENERATION":
            return Call(row, {}, None)
        if _has(given := structure(fields["input"]), "messages"):
            return Call(row, given, structure(fields["output"]), failed)
        if is_observation:
            messages = given if isinstance(given, list) else [{"role": "user", "content": given}]
            return Call(row, {"messages": messages}, structure(fields["output"]), failed)
    return None


def _has(value: Any, *keys: str) -> bool:
    return isinstance(value, dict) and any(key in value for key in keys)


def _body(value: Any) -> Any:
    return structure(value["body"]) if _has(value, "body") else value


def asked_in(call: Call) -> Row:
    """Return a call's request as a row of `messages`, or raise Unusable."""
    request = call.request or {}
    try:
        messages = read_messages(request.get("messages") or None)
    except ValueError:
        raise Unusable("not a chat in text") from None
    if not any(message["role"] == "user" and message["content"] for message in messages):
        raise Unusable("not a chat in text")
    _check_whole(messages)
    beside = {key: request.get(key) for key in ("system", "response_format")}
    beside |= {"tools": request.get("tools") or request.get("functions"), MARK: call.row.fields.get(MARK)}
    fields = {"messages": messages} | {key: value for key, value in beside.items() if value}
    return Row(call.row.file, call.row.place, share_tools(fields))


def reply_in(response: Any) -> Message:
    """Return the assistant's message of a response, or raise Unusable."""
    if isinstance(response, dict) and str(response.get("status_code", 200)) != "200":
        raise Unusable("failed")
    message = response = _body(response) if _has(response, "status_code") else response
    if not response or (_has(response, "error") and response["error"]):
        raise Unusable("failed")
    if _is_students(response):
        raise Unusable("answered by a student")
    if _has(response, "choices"):
        choice = response["choices"][0] if isinstance(response["choices"], list) and response["choices"] else None
        if not (isinstance(choice, dict) and isinstance(message := choice.get("message"), dict)):
            raise Unusable("failed")
        if (reason := choice.get("finish_reason")) in ("length", "content_filter"):
            raise Unusable("cut off" if reason == "length" else "refused")
    elif not _has(message, "role", "tool_calls", "function_call"):
        message = {"content": message}  # Langfuse stores a streamed reply as its text alone.
    if message.get("refusal"):
        raise Unusable("refused")
    said = {key: message.get(key) for key in ("content", "tool_calls", "function_call")}
    try:
        (reply,) = read_messages([{"role": "assistant"} | said])
    except ValueError:
        raise Unusable("malformed") from None
    if not all(isinstance(call["function"]["arguments"], dict) for call in reply.get("tool_calls", ())):
        raise Unusable("malformed")
    _check_whole([reply])
    return reply | {"content": reply["content"].rpartition("</think>")[2].strip()}


def _is_students(response: Any) -> bool:
    """Recognise a student's reply, also in the log of a proxy or an app that keeps only some of its fields."""
    if not isinstance(response, dict):
        return False
    mark, calls = response.get(MARK), response.get("tool_calls")
    ids = [each.get("id") for each in [response, *(calls if isinstance(calls, list) else ())] if isinstance(each, dict)]
    return (isinstance(mark, dict) and mark.get("answered_by") == "student") or any(
        str(each).startswith((f"chatcmpl-{MARK}", f"call_{MARK}")) for each in ids
    )


def _check_whole(messages: Sequence[Message]) -> None:
    if any(sign in message["content"] for message in messages for sign in CENSORED):
        raise Unusable("redacted or shortened by the logger")


def conversations_of(calls: Sequence[Call]) -> list[Row]:
    """Return a row for each call that can be learned from. A Batch request without a result has no answer yet."""
    rows, left_out = [], Counter[str]()
    for call in _joined(calls):
        try:
            rows.append(_conversation(call))
        except Unusable as cause:
            left_out[str(cause)] += 1
    causes = ", ".join(f"{count:,} {cause}" for cause, count in left_out.most_common())
    if calls and not rows:
        raise InputError(f"{calls[0].row.file}: none of its calls can be learned from: {causes}.")
    if left_out:
        log.warning("%s: calls left out: %s.", calls[0].row.file, causes)
    return rows


def _conversation(call: Call) -> Row:
    if call.failed:
        raise Unusable("failed")
    row = asked_in(call)
    if call.batch_id is not None and call.response is None:
        return row
    if str(call.row.fields.get("model") or call.row.fields.get("provided_model_name")).startswith(f"{MARK}/"):
        raise Unusable("answered by a student")
    reply = reply_in(call.response)
    if not (reply["content"] or reply.get("tool_calls")):
        if "tools" not in row.fields:
            raise Unusable("empty")
        reply["content"] = "[]"
    return replace(row, fields=row.fields | {"messages": [*row.fields["messages"], reply]})


def _joined(calls: Sequence[Call]) -> list[Call]:
    """Give each Batch request its result. Results come in any order, and a retry's success beats a failure."""
    requests, results = dict[str | None, Call](), dict[str | None, Call]()
    for call in calls:
        if call.request is None:
            if call.batch_id not in results or (not call.failed and str(call.response.get("status_code")) == "200"):
                results[call.batch_id] = call
        elif call.batch_id is not None and requests.setdefault(call.batch_id, call).request != call.request:
            problem = f"another request has the custom_id {call.batch_id!r:.60}. Give each request an id of its own."
            raise row_error(call.row.file, call.row.place, problem)
    if alone := next((result for key, result in results.items() if key not in requests), None):
        problem = (
            f"a Batch result, and no request has its custom_id {alone.batch_id!r:.60}. Give the requests' file too."
        )
        raise row_error(alone.row.file, alone.row.place, problem)
    return [
        replace(call, response=result.response, failed=result.failed)
        if (result := results.get(call.batch_id))
        else call
        for call in calls
        if call.request is not None
    ]
