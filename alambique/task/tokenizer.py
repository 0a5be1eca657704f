"""Train a tokenizer for one task's prompts and answers, so that a model of a million parameters can learn it.

Extraction is mostly copying, and an ordinary BPE spells a word one way after a space and another way after a quote.
Here no merge crosses the start of a word, so a value has the same tokens in the prompt and in the answer. Only the
common words around the values keep their space, which shortens a prompt and shows one token ahead where a value ends.
The fixed text between the values of a JSON answer becomes whole tokens.

Anyone can read a released tokenizer, so it holds whole only the words that many rows have in lower case, where a copied
value, which may be a name, counts once however often it recurs. Any other word is spelt in pieces that have three
letters at most, or that many different words share.
"""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from tokenizers import AddedToken, Tokenizer, pre_tokenizers, processors

from alambique.data.tokens.train_tokenizer import END_TOKEN, QWEN2_SPLIT, shrunk, train_tokenizer
from alambique.task.fields import COPIED_SHARE, Fields, leaves, places

FEWEST_ROWS, FEWEST_SHARE = 10, 0.001  # Text that fewer rows have is spelt in pieces.
CASED_SHARE = 0.1  # Values are written with capitals if this share of them has one.
SPARE = 8  # This many times the tokens are trained, so that short pieces take the places of those that are dropped.
PIECE_LETTERS, PIECE_BYTES = 3, 5  # Two Chinese characters may be a name, and take six bytes.
WORD = re.compile(r"[^\W\d_]+|[^\x00-\x7f]")
SPACED_WORD = re.compile(r" [^\W\d_]+")
MOST_STARTING = 0.1  # A word that starts a value more often than this does not keep its space.
# Ollama garbles an added token that is not ASCII, and a run of capitalised words may be a person's name.
NOT_IN_MACROS = re.compile(r"\w*(?:[^\x00-\x7f]\w*)+|[A-Z]\w*(?: (?:\w+ )?[A-ZÀ-Þ]\w*)+")
JSON_MARK = re.compile(r'["{}\[\]]')  # A span without one would also match inside the words of a prompt.
AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
# This is Llama 3's split, with which llama.cpp looks a whole word up before it merges anything.
LLAMA3_SPLIT = QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def train_task_tokenizer(pairs: Sequence[tuple[str, str]], size: int) -> Tokenizer:
    """Return a tokenizer of at most `size` tokens for these (prompt, answer) pairs."""
    fields, room = Fields.learn(pairs), max(size - 257, 0)
    fewest = max(FEWEST_ROWS, FEWEST_SHARE * len(pairs))
    common, private = _sort_words(pairs, fields, fewest)
    spans = Counter(span for _, answer in set(pairs) for span in set(_envelope(answer, fields)))
    macros = [span for span in _ranked(spans) if spans[span] >= FEWEST_ROWS][: room // 2]
    macros.sort(key=len, reverse=True)  # Ollama looks for them in this order, and llama.cpp for the longest first.
    known = re.compile("|".join(map(re.escape, macros)) or "$^")
    texts = [text for prompt, answer in pairs for text in (prompt, *known.split(answer))]
    spaced = [word for word in _words_around_values(pairs, fields) if word[1:] in common] if fields.copied else []
    spaced = spaced[: room // 4]
    if fields.copied or (not macros and _copies_words(pairs)):
        whole = set(spaced)
        texts = [SPACED_WORD.sub(lambda word: " " if word[0] in whole else word[0], text) for text in texts]
        texts = [word for text in texts for word in WORD.findall(text)]
    merged = size - len(macros) - len(spaced)
    # llama.cpp refuses a BPE that has no merge, and rows of digits alone would give none.
    tokenizer = train_tokenizer([*texts, "de", "de"], SPARE * size, quiet=True)
    tokenizer = _with_whole_words(shrunk(_without_private_tokens(tokenizer, common, private), merged), spaced)
    tokenizer.add_tokens([AddedToken(macro, normalized=False) for macro in macros])
    # A fixed first token gives attention a place to rest, other than the prompt's first word.
    begin = [(END_TOKEN, tokenizer.token_to_id(END_TOKEN))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{END_TOKEN} $A", special_tokens=begin)
    return tokenizer


def _ranked(counts: Counter[str]) -> list[str]:
    return sorted(counts, key=lambda text: (-counts[text], text))


def _spelling(text: str) -> str:
    """Return `text` as a byte-level vocabulary spells it, with a character for each byte."""
    return AS_BYTES.pre_tokenize_str(text)[0][0]


def _copied_values(answer: str, fields: Fields) -> Iterator[tuple[Hashable, str]]:
    """Yield each copied value with its field. In a list's item, the categories beside a value name its field."""
    found = leaves(answer)
    tags = [leaf for leaf in found if leaf.path in fields.categories and "[]" in leaf.path]
    for leaf in found:
        if leaf.path in fields.copied and isinstance(leaf.value, str):
            yield (leaf.path, *(tag.value for tag in tags if tag.within == leaf.within)), leaf.value


def _are_cased(values: Sequence[tuple[Hashable, str]]) -> bool:
    """Say whether the rows write names with capitals. If they do not, any copied word may be a name."""
    return sum(value != value.lower() for _, value in values) >= CASED_SHARE * len(values)


def _fields_of_nouns(values: Sequence[tuple[Hashable, str]]) -> set[Hashable]:
    """Return the fields that repeat a few values in lower case, in rows that do write their names with capitals."""
    if not _are_cased(values):
        return set()
    rows, distinct = Counter(field for field, _ in values), Counter(field for field, _ in set(values))
    capitals = Counter(field for field, value in values if value != value.lower())
    return {f for f, count in rows.items() if FEWEST_ROWS * distinct[f] <= count and capitals[f] < CASED_SHARE * count}


def _sort_words(pairs: Sequence[tuple[str, str]], fields: Fields, fewest: float) -> tuple[set[str], set[str]]:
    """Return the words that the tokenizer may hold whole, and all the others."""
    outside, inside = Counter[str](), Counter[str]()
    rows = {pair: list(_copied_values(pair[1], fields)) for pair in pairs}
    copies = [value for values in rows.values() for value in values]
    nouns = _fields_of_nouns(copies)
    for (prompt, answer), values in rows.items():
        copied = {word for field, value in values if field not in nouns for word in WORD.findall(value.lower())}
        for word in set(WORD.findall(f"{prompt} {answer}")):
            (inside if word.lower() in copied else outside)[word] += 1
    words = outside + inside
    distinct = {value for _, value in copies} if _are_cased(copies) else set()
    shared = Counter(word for value in distinct for word in set(WORD.findall(value)))
    # "Quero" passes if "quero" does. "maria", as in an address, fails if it is more often "Maria".
    plain = {word for word, count in outside.items() if count >= max(fewest, inside[word] / 2)}
    plain = {word for word in plain | {word for word in shared if shared[word] >= fewest} if word == word.lower()}
    plain = {word for word in plain if 2 * words[word] > words[word.capitalize()] or word == word.capitalize()}
    common = {word for word in words if word.lower() in plain}
    return common, words.keys() - common


def _without_private_tokens(tokenizer: Tokenizer, common: set[str], private: set[str]) -> Tokenizer:
    """Drop every token that is no part of a common word, short piece or shared piece, and the merges that need it."""
    layout, readable = json.loads(tokenizer.to_str()), "\n".join(_spelling(f" {word}") for word in common)

    spellings = "\n".join({word.lower() for word in common | private})

    def is_public(token: str) -> bool:
        text = tokenizer.decoder.decode([token])
        letters = "".join(WORD.findall(text))
        is_short = len(letters) <= PIECE_LETTERS and len(token) - (len(text) - len(letters)) <= PIECE_BYTES
        if token in readable or letters in common or (is_short and (len(letters) < 3 or letters not in private)):
            return True
        return letters not in private and spellings.count(letters.lower()) >= FEWEST_ROWS

    model = layout["model"]
    merged = {left + right for left, right in model["merges"]}
    kept, merges = model["vocab"].keys() - merged, []
    for left, right in model["merges"]:
        if left in kept and right in kept and is_public(left + right):
            kept.add(left + right)
            merges.append([left, right])
    tokens = sorted(kept, key=model["vocab"].__getitem__)
    model |= {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}
    return Tokenizer.from_str(json.dumps(layout))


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
    return [word for word in _ranked(outside) if outside[word] >= max(inside[word] / 2, starting[word] / MOST_STARTING)]


def _with_whole_words(tokenizer: Tokenizer, words: Sequence[str]) -> Tokenizer:
    """Add tokens that no merge leads to, so that they stand for whole words and never for the start of a longer one."""
    if not words:
        return tokenizer
    layout = json.loads(tokenizer.to_str())
    layout["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = LLAMA3_SPLIT
    layout["model"]["ignore_merges"] = True
    for word in words:
        layout["model"]["vocab"].setdefault(_spelling(word), len(layout["model"]["vocab"]))
    return Tokenizer.from_str(json.dumps(layout))


def _envelope(answer: str, fields: Fields) -> Iterator[str]:
    """Yield the text between a JSON answer's values. A category is joined to the text that follows it."""
    start, found, spans = 0, leaves(answer), []
    for leaf in found:
        spans.append(answer[start : leaf.start])
        is_category = isinstance(leaf.value, bool | None) or (leaf.path in fields.categories and leaf.value != "")
        start = leaf.start if is_category else leaf.stop
    for span in [*spans, answer[start:]] if found else ():
        yield from (part for part in NOT_IN_MACROS.split(span) if len(part) > 1 and JSON_MARK.search(part))


def _copies_words(pairs: Sequence[tuple[str, str]]) -> bool:
    copied = total = 0
    for prompt, answer in pairs:
        asked, words = set(WORD.findall(prompt)), WORD.findall(answer)
        copied, total = copied + sum(word in asked for word in words), total + len(words)
    return copied >= COPIED_SHARE * total
