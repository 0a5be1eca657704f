"""Train a tokenizer for one task's prompts and answers, so that a model of a million parameters can learn it.

Extraction is mostly copying, and an ordinary BPE spells a word one way after a space and another way after a quote.
Here no merge crosses the start of a word, so a value has the same tokens in the prompt and in the answer. Only the
common words around the values keep their space, which shortens a prompt and shows one token ahead where a value ends.
The fixed text between the values of a JSON answer becomes whole tokens.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from tokenizers import AddedToken, Tokenizer, pre_tokenizers, processors

from alambique.data.tokens.train_tokenizer import END_TOKEN, QWEN2_SPLIT, train_tokenizer
from alambique.task.fields import COPIED_SHARE, Fields, leaves, places

FEWEST_ROWS = 3  # A span that is seen less often is spelt in pieces, and so is never stored in the tokenizer.
WORD = re.compile(r"[^\W\d_]+|[^\x00-\x7f]")
SPACED_WORD = re.compile(r" [^\W\d_]+")
FEWEST_SPACED = 8
MOST_STARTING = 0.1  # A word that starts a value more often than this does not keep its space.
# This is Llama 3's split, with which llama.cpp looks a whole word up before it merges anything.
LLAMA3_SPLIT = QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def train_task_tokenizer(pairs: Sequence[tuple[str, str]], size: int) -> Tokenizer:
    """Return a tokenizer of at most `size` tokens for these (prompt, answer) pairs."""
    fields, room = Fields.learn(pairs), max(size - 257, 0)
    spans = Counter(span for _, answer in pairs for span in dict.fromkeys(_envelope(answer, fields)))
    macros = [span for span in _ranked(spans) if spans[span] >= FEWEST_ROWS and len(span) > 1][: room // 2]
    known = re.compile("|".join(map(re.escape, sorted(macros, key=len, reverse=True))) or "$^")
    texts = [text for prompt, answer in pairs for text in (prompt, *known.split(answer))]
    spaced = _words_around_values(pairs, fields)[: room // 4] if fields.copied else []
    if fields.copied or (not macros and _copies_words(pairs)):
        whole = set(spaced)
        texts = [SPACED_WORD.sub(lambda word: " " if word[0] in whole else word[0], text) for text in texts]
        texts = [word for text in texts for word in WORD.findall(text)]
    # llama.cpp refuses a BPE that has no merge, and rows of digits alone would give none.
    tokenizer = _with_whole_words(train_tokenizer([*texts, "de", "de"], size - len(macros) - len(spaced)), spaced)
    tokenizer.add_tokens([AddedToken(macro, normalized=False) for macro in macros])
    # A fixed first token gives attention a place to rest, other than the prompt's first word.
    begin = [(END_TOKEN, tokenizer.token_to_id(END_TOKEN))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{END_TOKEN} $A", special_tokens=begin)
    return tokenizer


def _ranked(counts: Counter[str]) -> list[str]:
    return sorted(counts, key=lambda text: (-counts[text], text))


def _words_around_values(pairs: Sequence[tuple[str, str]], fields: Fields) -> list[str]:
    """Return, each with its space, the prompts' common words that often stand outside values and seldom start one."""
    outside, inside, starting = Counter[str](), Counter[str](), Counter[str]()
    for prompt, answer in pairs:
        values = [leaf.value for leaf in leaves(answer) if leaf.path in fields.copied]
        spans = [(start, start + len(value)) for value in values for start in places(value, prompt)]
        for word in SPACED_WORD.finditer(prompt):
            first = word.start() + 1
            starting[word[0]] += any(start == first for start, _ in spans)
            (inside if any(start <= first < stop for start, stop in spans) else outside)[word[0]] += 1
    return [
        word
        for word in _ranked(outside)
        if outside[word] >= max(FEWEST_SPACED, inside[word] / 2, starting[word] / MOST_STARTING)
    ]


def _with_whole_words(tokenizer: Tokenizer, words: Sequence[str]) -> Tokenizer:
    """Add tokens that no merge leads to, so that they stand for whole words and never for the start of a longer one."""
    if not words:
        return tokenizer
    layout, as_bytes = json.loads(tokenizer.to_str()), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    layout["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = LLAMA3_SPLIT
    layout["model"]["ignore_merges"] = True
    for word in words:
        layout["model"]["vocab"].setdefault(as_bytes.pre_tokenize_str(word)[0][0], len(layout["model"]["vocab"]))
    return Tokenizer.from_str(json.dumps(layout))


def _envelope(answer: str, fields: Fields) -> Iterator[str]:
    """Yield the text between a JSON answer's values. A category is joined to the text that follows it."""
    start, found = 0, leaves(answer)
    for leaf in found:
        yield answer[start : leaf.start]
        is_category = isinstance(leaf.value, bool | None) or (leaf.path in fields.categories and leaf.value != "")
        start = leaf.start if is_category else leaf.stop
    if found:
        yield answer[start:]


def _copies_words(pairs: Sequence[tuple[str, str]]) -> bool:
    copied = total = 0
    for prompt, answer in pairs:
        asked, words = set(WORD.findall(prompt)), WORD.findall(answer)
        copied, total = copied + sum(word in asked for word in words), total + len(words)
    return copied >= COPIED_SHARE * total
