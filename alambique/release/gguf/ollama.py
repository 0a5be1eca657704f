"""Write the Modelfile that makes Ollama prompt a model as it was trained.

Ollama's templates are in Go's language, not Jinja. So the chat template is rendered around placeholders, and the text
between them becomes a Go template, which is then checked against a longer conversation.
"""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gguf import TokenType

from alambique.data.rows.documents import Turn
from alambique.data.tokens.chat import AnswerEncoder
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.release.gguf.architecture import read_architecture
from alambique.release.gguf.special import read_special
from alambique.release.gguf.vocabulary import read_vocabulary

MODELFILE = "Modelfile"
USUAL_CONTEXT = 4096  # Ollama reserves memory for the whole context, so a longer one is set only if it was trained.
SYSTEM, ASKED, ANSWERED = "SYSTEM7f3a", "USER7f3a", "ASSISTANT7f3a"
IS_LAST = "eq (len (slice $.Messages $i)) 1"
# Ollama runs these architectures in an engine of its own, with these splittings whatever the file names.
OWN_ENGINE = {"qwen3": {"qwen2"}, "gemma3": {"default"}, "lfm2": {"llama-bpe", "dbrx"}}
SAME_BUT_FOR_DIGITS = {"qwen2", "llama-bpe", "dbrx"}

Render = Callable[[Sequence[Turn]], str]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    """The text that a chat template puts around messages."""

    start: str = ""  # This comes before the first user message, when there is no system message.
    end: str = ""  # This comes after the last user message.
    around_system: tuple[str, str] | None = None  # Without it, the template has no place for a system message.
    between: tuple[str, str] | None = None  # These follow an earlier question and its answer, if history is kept.

    def text(self, turns: Sequence[Turn]) -> str:
        """Return the prompt that `go_template` gives for `turns`."""
        system = "".join(content for role, content in turns if role == "system")
        *history, last = (content for role, content in turns if role != "system")
        start = system.join(self.around_system) if system and self.around_system else self.start
        earlier = [text + self.between[index % 2] for index, text in enumerate(history)] if self.between else []
        return start + "".join(earlier) + last + self.end

    def go_template(self) -> str:
        start, content = _literal(self.start), "{{ .Content }}"
        if self.around_system:
            system = "{{ .System }}".join(map(_literal, self.around_system))
            start = "{{ if .System }}" + system + "{{ else }}" + start + "{{ end }}"
        turn = "{{ if " + IS_LAST + " }}" + content + _literal(self.end)
        if self.between:
            for role, after in zip(("user", "assistant"), self.between, strict=True):
                turn += '{{ else if eq .Role "' + role + '" }}' + content + _literal(after)
        return start + "{{ range $i, $_ := .Messages }}" + turn + "{{ end }}{{ end }}"


def ollama_fault(model: Path) -> str | None:
    """Say why Ollama would misread the GGUF of the transformers folder `model`, if it would."""
    architecture = read_architecture(model)
    if (assumed := OWN_ENGINE.get(architecture.name)) is None:
        return None
    vocabulary = read_vocabulary(model, architecture.vocab_size)
    tokens = list(zip(vocabulary.tokens, vocabulary.types, strict=True))
    joins_digits = any(kind == TokenType.NORMAL and re.fullmatch("[0-9]{2,}", text) for text, kind in tokens)
    splitting = vocabulary.splitting
    if splitting.name not in assumed and (joins_digits or not {splitting.name, *assumed} <= SAME_BUT_FOR_DIGITS):
        return f"gives every {architecture.name} model its family's way of splitting text, and this one has another"
    added = (text for text, kind in tokens if kind == TokenType.USER_DEFINED and not splitting.sentencepiece)
    if garbled := next((text for text in added if not text.isascii()), None):
        return f"garbles a {architecture.name} model's added tokens that are not ASCII, such as {garbled!r:.60}"
    return None


def modelfile(model: Path, gguf_name: str, trained_context: int | None, greedy: bool) -> str:
    """Return the Modelfile for the file `gguf_name`, which was made from the transformers folder `model`."""
    vocabulary = Vocabulary.load(model)
    special, encoder = read_special(model, vocabulary.backend), AnswerEncoder(vocabulary)
    added = str(vocabulary.backend.id_to_token(special.bos)) if special.add_bos else ""  # Ollama adds it by itself.

    def render(turns: Sequence[Turn]) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        return encoder.template.render(messages, {}, reply_follows=True).removeprefix(added)

    lines = [f"FROM ./{gguf_name}"]
    if layout := _find_layout(render) if vocabulary.chat_template else Layout():
        lines.append(f'TEMPLATE """{layout.go_template()}"""')
    else:
        log.warning("This chat template cannot be translated for Ollama. Add a TEMPLATE to the release's Modelfile.")
    spellings = (str(vocabulary.backend.id_to_token(token)) for token in special.ends)
    # llama.cpp stops at these tokens anyway, so one whose spelling a Modelfile cannot quote is left out.
    lines += [f'PARAMETER stop "{spelling}"' for spelling in spellings if re.fullmatch(r"[<\[][!#-~]+", spelling)]
    context = min(read_architecture(model).context, max(trained_context or 0, USUAL_CONTEXT))
    lines += [f"PARAMETER num_ctx {context}", "PARAMETER repeat_penalty 1"]  # Ollama's default is 1.1.
    return "\n".join([*lines, *(["PARAMETER temperature 0"] if greedy else [])]) + "\n"


def _find_layout(render: Render) -> Layout | None:
    def pieces(*turns: Turn) -> list[str]:
        return re.split("|".join((SYSTEM, ASKED, ANSWERED)), render(turns))

    asked, answered, system = ("user", ASKED), ("assistant", ANSWERED), ("system", SYSTEM)
    around_system = None
    with suppress(InputError, ValueError):  # Some templates refuse a system message, and some leave it out.
        before, after, _ = pieces(system, asked)
        around_system = before, after
    try:
        start, end = pieces(asked)
        _, *between, _ = pieces(asked, answered, asked)
        layout = Layout(start, end, around_system, (between[0], between[1]) if between else None)
        longer = [("user", "one"), ("assistant", "two"), ("user", "three"), ("assistant", "four"), ("user", "five")]
        checks = [longer, [system, *longer]] if around_system else [longer]
        return layout if all(layout.text(turns) == render(turns) for turns in checks) else None
    except (InputError, ValueError, IndexError):
        return None


def _literal(text: str) -> str:
    """Quote `text` as a Go string, so that nothing in it can end the template or act as one."""

    def escaped(letter: str) -> str:
        known = {"\n": "\\n", "\\": "\\\\", '"': '\\"'}
        return known.get(letter) or (letter if letter.isprintable() else f"\\U{ord(letter):08x}")

    return '{{ "' + "".join(map(escaped, text)) + '" }}' if text else ""
