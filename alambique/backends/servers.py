"""Recognise Ollama and llama-server by their first reply, and find prompts that a server cut without a word.

Ollama drops a chat's oldest messages, and then the start of the last one, to fit its context. Only `usage` shows that.
"""

from dataclasses import dataclass
from typing import Any

from alambique.backends.completions import part
from alambique.backends.dialect import Request
from alambique.backends.remote import Api
from alambique.backends.reply import Reply

FEWEST_TOKENS = 256  # No context is smaller, so a lower count is a server's placeholder.
USUAL_CONTEXTS = [2**power for power in range(11, 21)]
MARGIN = 8  # A cut prompt is within this many tokens of the context, or of half of it in newer Ollama.
TEMPLATE_TOKENS = 32  # A template adds at most this many to a message.
PADDING = "This sentence only makes the prompt longer. "
CUT = "The server read only a part of the prompt. Give it a longer context (for Ollama, OLLAMA_CONTEXT_LENGTH)."


@dataclass(frozen=True)
class Server:
    slots: int | None = None  # It answers this many requests at once.
    context: int | None = None  # It cuts prompts to this many tokens.
    ignores_tools: bool = False

    @staticmethod
    def of(api: Api, model: str, completion: dict[str, Any]) -> "Server":
        if completion.get("system_fingerprint") == "fp_ollama":  # It has one slot by default, and does not tell.
            loaded = api.describe("/api/ps").get("models") or ()
            contexts = (part(each, "context_length") for each in loaded if part(each, "name") in _names(model))
            return Server(1, next(contexts, None))
        if "timings" in completion:
            props = api.describe("/props")
            return Server(props.get("total_slots"), None, part(props, "chat_template_caps", "supports_tools") is False)
        return Server()

    def overflowed(self, reply: Reply) -> bool:
        """Say whether the answer pushed the prompt's start out of the context."""
        return bool(self.context) and reply.prompt_tokens + reply.completion_tokens > (self.context or 0)

    def may_have_cut(self, request: Request, reply: Reply) -> bool:
        """Say whether the count of prompt tokens is one that a cut would give. `padded` then settles it."""
        read, texts = reply.prompt_tokens, request.texts
        if self.context and read:
            # A message was dropped only if it did not fit, and it has no more tokens than bytes.
            dropped = max((len(text.encode()) for text in texts[_oldest(request) : -1]), default=0)
            if read + dropped + TEMPLATE_TOKENS >= self.context or abs(read - self.context // 2) <= MARGIN:
                return True
        at_a_limit = any(abs(read - context) <= MARGIN for context in USUAL_CONTEXTS)
        return at_a_limit or FEWEST_TOKENS <= read < max(len(texts[-1].split()), len(texts[-1]) // 8)


def padded(request: Request) -> Request:
    """Return the request with a longer oldest message. If the count of tokens stays, the server does not read that."""
    return request.with_text(_oldest(request), PADDING + request.texts[_oldest(request)])


def _oldest(request: Request) -> int:
    return int(isinstance(request.content, list) and request.content[0]["role"] == "system")


def _names(model: str) -> tuple[str, str]:
    return model, f"{model}:latest"
