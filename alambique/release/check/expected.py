"""Record what a language model does on a few of its validation rows, for its released formats to be compared with."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from transformers import GenerationConfig, PreTrainedModel

from alambique.data.rows.columns import Kind
from alambique.data.rows.documents import Document
from alambique.data.rows.messages import Message
from alambique.data.tokens.chat import AnswerEncoder, without_template
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.models.load import frozen_model
from alambique.models.pretrained import isolated
from alambique.models.prompting import AFTER_INSTRUCTION, Prompting, prompting_of
from alambique.models.resolve import ModelRef

TOKENISED_ROWS, ANSWERED_ROWS, ANSWER_TOKENS = 16, 4, 16
LARGE_MODEL, LARGE_ANSWER_TOKENS = 1e9, 4  # Above this many parameters, a CPU takes seconds for a token.
TEXT_CHARS, TEXT_PROMPT_CHARS, MAX_CONTEXT = 1000, 64, 2048
NEAR_TIE = 0.1  # This is a share of the logits' standard deviation. 16-bit weights move a logit by far less.
PROBES = "Era uma vez, em São João, em 1867", "Era uma vez, em 1867", "a"

Messages = list[Message]


@dataclass(frozen=True)
class Row:
    text: str  # This is the start of the row's own text, which is tokenised without special tokens.
    text_ids: list[int]
    prompt: str | None  # A bare prompt has this, a conversation has `messages`, and a pair has both.
    messages: Messages | None
    ids: list[int]  # Training gave the prompt these ids.
    stop: int  # Training put this token after the answer.
    answer: str = ""


@dataclass(frozen=True)
class Answer:
    row: Row
    prompt: list[int]
    ids: list[int]  # This is the model's greedy answer.
    near_ties: list[set[int]]  # At each place, rounding could have chosen any of these tokens.


@dataclass(frozen=True)
class Expected:
    rows: list[Row]
    answers: list[Answer]
    ignores_system: bool


@isolated()
def expected_of(model: ModelRef) -> Expected:
    network, prompting = frozen_model(model, torch.device("cpu")), prompting_of(model)
    context = min(model.context or MAX_CONTEXT, MAX_CONTEXT)
    encoder = AnswerEncoder(model.vocabulary)
    # Runtimes go wrong most often over accents, so rows that have them come first.
    documents = sorted(prompting.documents, key=lambda document: all(map(str.isascii, document.parts)))
    rows, probe = (
        _rows(encoder, prompting, documents, context),
        _rows(encoder, prompting, _probes(prompting), context)[:1],
    )
    if not rows or (prompting.form != "text" and not any(document.turns for document in prompting.documents)):
        rows = probe + rows
    most = ANSWER_TOKENS if network.num_parameters() < LARGE_MODEL else LARGE_ANSWER_TOKENS
    tokens = min(most, max(context // 4, 1))
    shortest = sorted(rows, key=lambda row: (row.text.isascii(), len(row.ids)))[:ANSWERED_ROWS]
    # A prompt that leaves no room for an answer loses its start, since both sides are given the same ids anyway.
    answers = [_answer(network, model.vocabulary, row, row.ids[tokens + 2 - context :], tokens) for row in shortest]
    return Expected(rows + probe, [answer for answer in answers if answer.ids], prompting.ignores_system)


def _probes(prompting: Prompting) -> list[Document]:
    """Return stand-ins for validation rows, best first. A small vocabulary may lack some of their letters."""
    if prompting.form == "text":
        return [Document(text) for text in PROBES]
    kind: Kind = "chat" if prompting.form == "chat" else "instruction" if prompting.suffix else "pair"
    return [Document("", (("user", text), ("assistant", "a")), kind) for text in PROBES]


def _rows(encoder: AnswerEncoder, prompting: Prompting, documents: list[Document], context: int) -> list[Row]:
    vocabulary = encoder.vocabulary
    rows: list[Row] = []
    for document in documents:
        # Training reads a special token's spelling as text and runtimes do not, and each has its own way with <unk>.
        text = " ".join(document.parts)
        if any(spelling in text for spelling in encoder.specials.values()):
            continue
        with suppress(InputError):  # A template may refuse the probe.
            row = _row(encoder, prompting, document, context)
            rows += [row] if row and vocabulary.unknown not in (*row.ids, *row.text_ids) else []
        if len(rows) == TOKENISED_ROWS:
            break
    return rows


def _row(encoder: AnswerEncoder, prompting: Prompting, document: Document, context: int) -> Row | None:
    vocabulary, turns = encoder.vocabulary, document.turns
    text = " ".join(document.parts)[:TEXT_CHARS].strip()
    text_ids = vocabulary.encode(text)
    if not turns:
        prompt = text[:TEXT_PROMPT_CHARS].rstrip()
        while len(prompt) > 1 and len(vocabulary.encode(prompt)) > context // 2:
            prompt = prompt[: len(prompt) // 2].rstrip()
        ids = vocabulary.begin + vocabulary.encode(prompt)
        return Row(text, text_ids, None if prompting.form == "chat" else prompt, None, ids, vocabulary.end)
    last = max((place for place, (role, _) in enumerate(turns) if role == "assistant"), default=0)
    trained, targets = encoder.encode(document)
    if not (last and turns[last - 1][1] and any(targets)):
        return None
    asked, answer = document.messages[:last], turns[last][1]
    # Runtimes differ over tools and reasoning, and a template that prints today's date cannot repeat itself.
    dated = any(word in (vocabulary.chat_template or "") for word in ("strftime_now", "date_string"))
    messages = None if dated or document.extras or any(role == "tool" for role, _ in turns) else asked
    if document.kind == "chat" or (document.kind == "instruction" and vocabulary.chat_template):
        return Row(text, text_ids, None, messages, encoder.prompt(asked, document.variables), encoder.turn_end, answer)
    suffix = AFTER_INSTRUCTION if document.kind == "instruction" else ""
    bare = None if prompting.form == "chat" else without_template(asked, document.variables) + suffix
    templated = prompting.form == "pair" and suffix == prompting.suffix and len(asked) == 1 + (turns[0][0] == "system")
    ids = trained[: targets.index(True)]
    return Row(text, text_ids, bare, messages if templated else None, ids, vocabulary.end, answer)


@torch.no_grad()
def _answer(network: PreTrainedModel, vocabulary: Vocabulary, row: Row, prompt: list[int], tokens: int) -> Answer:
    # Runtimes differ over which other special tokens end a text, so an answer is compared up to the first of them.
    specials = [index for index, token in vocabulary.backend.get_added_tokens_decoder().items() if token.special]
    network.generation_config = GenerationConfig(
        max_new_tokens=tokens, eos_token_id=sorted({vocabulary.end, *specials}), pad_token_id=vocabulary.end
    )
    inputs = torch.tensor([prompt])
    ids = network.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs))[0, len(prompt) :].tolist()
    # llama-server writes only valid text, so it would rightly turn aside where the model does not.
    while ids and ({"\ufffd", "\0"} & set(vocabulary.decode(ids)) or None in map(vocabulary.backend.id_to_token, ids)):
        ids.pop()
    logits = answer_logits(network, prompt, ids)
    close = [each >= each.max() - NEAR_TIE * each.std() for each in logits]
    return Answer(row, prompt, ids, [set(each.nonzero().flatten().tolist()) for each in close])


@torch.no_grad()
def answer_logits(network: PreTrainedModel, prompt: list[int], answer: list[int]) -> torch.Tensor:
    """Return the logits [answer tokens, vocabulary] from which each token of `answer` is chosen."""
    logits = network(input_ids=torch.tensor([prompt + answer[:-1]]), use_cache=False).logits[0].float()
    return logits[len(logits) - len(answer) :]
