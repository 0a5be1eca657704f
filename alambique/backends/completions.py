"""Read the body of a completion, in the forms that OpenAI-compatible servers give it."""

import json
import math
import re
from typing import Any

from alambique.backends.reasoning import without_reasoning
from alambique.backends.remote import error_text
from alambique.backends.reply import Reply
from alambique.task.fields import parse_structure

# Any other finish_reason, such as `error` or `insufficient_system_resource`, means that the server gave up.
NORMAL_ENDS = ("", "stop", "tool_calls", "function_call", "end_turn", "tool_use", "stop_sequence", "eos", "eos_token")
OUT_OF_ROOM = ("length", "max_tokens", "model_length")
FILTERED = re.compile("filter|safety|recitation|prohibited|blocklist|spii|sensitive|refusal|guardrail")
REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking")


def part(body: Any, *path: str | int) -> Any:
    """Return what lies at `path` in a server's JSON, or None."""
    try:
        for step in path:
            body = body[step]
    except (LookupError, TypeError):
        return None
    return body


def read_completion(body: dict[str, Any], prompt: str) -> tuple[Reply, bool]:
    """Return the reply without its reasoning, and whether the model reasoned. Tool calls are written as JSON."""
    choice = part(body, "choices", 0)
    message, end = part(choice, "message"), str(part(choice, "finish_reason") or "").lower()
    content = part(message, "content") if isinstance(message, dict) else part(choice, "text")
    thoughts = [thought for name in REASONING_FIELDS if (thought := part(message, name))]
    if isinstance(content, list):
        thoughts += [each for each in content if part(each, "type") != "text" or part(each, "thought")]
        content = "".join(str(part(each, "text") or "") for each in content if each not in thoughts)
    written = content if isinstance(content, str) else "" if content is None else json.dumps(content)
    text = "" if written in thoughts else without_reasoning(written, prompt)
    hidden = part(body, "usage", "completion_tokens_details", "reasoning_tokens")
    reasoned = bool(thoughts or hidden or text != written or (end in OUT_OF_ROOM and not written.strip()))

    refusal, failed = error_text(part(message, "refusal")) or None, False
    if FILTERED.search(end):
        refusal = refusal or f"The server's content filter withheld it ({end:.60})."
    elif end not in (*NORMAL_ENDS, *OUT_OF_ROOM) or part(choice, "error") or body.get("error"):
        refusal, failed = f"The server gave up on the answer ({end or 'error':.60}).", True
    elif not isinstance(message, dict) and content is None:
        refusal, failed = "The server's reply holds no message.", True
    used = [part(body, "usage", kind) for kind in ("prompt_tokens", "completion_tokens")]
    read, wrote = (int(count) if isinstance(count, int | float) else 0 for count in used)
    logs = [part(token, "logprob") for token in part(choice, "logprobs", "content") or ()]
    confidence = math.exp(sum(logs)) if logs and all(isinstance(each, int | float) for each in logs) else None
    return Reply(_calls(message) or text, end not in OUT_OF_ROOM, confidence, refusal, read, wrote, failed), reasoned


def _calls(message: Any) -> str:
    listed = part(message, "tool_calls")
    functions = [part(call, "function") for call in listed] if isinstance(listed, list) else []
    calls = []
    for function in filter(None, functions or [part(message, "function_call")]):
        arguments = part(function, "arguments") or {}
        parsed = parse_structure(arguments) if isinstance(arguments, str) else None
        calls.append({"name": part(function, "name"), "arguments": arguments if parsed is None else parsed})
    return json.dumps(calls[0] if len(calls) == 1 else calls, ensure_ascii=False) if calls else ""
