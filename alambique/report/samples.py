"""Generate a few seeded samples from a finished language model, with prompts from its own validation set."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from alambique.data.rows.documents import Document
from alambique.data.rows.split import Split
from alambique.data.tokens.chat import AnswerEncoder
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.models.resolve import ModelRef, resolve
from alambique.report.reading import Run, Sample

SAMPLES, TOKENS, TEMPERATURE = 3, 48, 0.7
LARGE = 500_000_000  # A model with this many parameters gets one sample, since a CPU generates few tokens a second.
LONGEST_PROMPT = 512  # It is counted in tokens.
OPENING = re.compile(r"\s*(?:\S+\s+){0,7}\S+")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Prompt:
    source: str
    ids: list[int]
    text: str
    expected: str | None
    chats: bool = False


def add_samples(run: Run, device: str) -> None:
    if run.condition != "finished" or run.facts.objective != "lm":
        return
    try:
        model = resolve(str(run.folder.path)).check_language_model()
        if model.base.missing_bytes():
            run.remarks.append("It has no samples, because its base would have to be downloaded.")
        else:
            run.samples = _write(run, model, device)
    except Exception as error:  # Whatever is wrong with the weights, the curves are still worth showing.
        log.warning("No samples of %s: %s", run.name, str(error).strip().partition("\n")[0] or type(error).__name__)
        run.remarks.append("It has no samples, because its model or validation set could not be loaded.")


def _write(run: Run, model: ModelRef, device: str) -> list[Sample]:
    run.folder.check_inputs()
    valid = Split.load(run.folder.inputs / "valid.json").valid
    longest = min((model.context or LONGEST_PROMPT) * 3 // 4, LONGEST_PROMPT)
    in_turn = zip_longest(*(_prompts(name, documents, model.vocabulary, longest) for name, documents in valid.items()))
    wanted = 1 if (run.facts.parameters or 0) >= LARGE else SAMPLES
    prompts = list(islice(filter(None, chain.from_iterable(in_turn)), wanted))
    if not prompts:
        run.remarks.append("It has no samples, because no validation prompt leaves room for an answer.")
        return []
    log.info("Writing samples of %s.", run.name)

    from alambique.models.generation import TextGenerator
    from alambique.models.sampling import Sampling

    writer, samples = TextGenerator(model, device), []
    if any(prompt.chats for prompt in prompts):
        writer.stop_at_end_of_turn()
    for seed, prompt in enumerate(prompts):
        new = writer.write(prompt.ids, Sampling(TOKENS, TEMPERATURE, 0.95, 1.0, seed))
        ended = new[-1] in writer.ends
        text = writer.continuation(prompt.ids, new[:-1] if ended else new)
        text = text if ended else text.rstrip("\ufffd") + "…"
        samples.append(Sample(prompt.source, prompt.text, text, prompt.expected))
    return samples


def _prompts(source: str, documents: list[Document], vocabulary: Vocabulary, longest: int) -> Iterator[_Prompt]:
    """Yield prompts formatted as in training: a text's first words, or everything before the first answer."""
    encoder = AnswerEncoder(vocabulary)
    for document in documents:
        roles = [role for role, _ in document.turns]
        if document.kind == "text" and (opening := OPENING.match(document.text[:80])):
            ids = [*vocabulary.document_start, *vocabulary.encode(opening[0])][:longest]
            yield _Prompt(source, ids, vocabulary.decode(ids), None)
        elif "assistant" in roles[1:] and roles[0] != "assistant":
            first = roles.index("assistant")
            ids, learn = encoder.encode(document)
            if True in learn and 0 < learn.index(True) <= longest:
                chats = document.kind != "pair" and bool(vocabulary.chat_template)
                asked = "\n\n".join(document.parts[:first])
                yield _Prompt(source, ids[: learn.index(True)], asked, document.parts[first], chats)
