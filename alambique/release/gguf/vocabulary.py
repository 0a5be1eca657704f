"""Turn tokenizer.json into llama.cpp's token table, which has a spelling and a type per row of the embedding."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer

from alambique.errors import InputError
from alambique.release.gguf.special import Special, read_special
from alambique.release.gguf.splitting import SPACE, Splitting, recognise

_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: list[TokenType]
    merges: list[list[str]]
    appended: int  # This many byte tokens follow the model's last row.
    splitting: Splitting
    special: Special
    caveats: list[str]
    strips_as_phi3: bool  # Its special tokens take the spaces after them, as Phi-3's do.

    def write(self, writer: GGUFWriter) -> None:
        writer.add_vocab_size(len(self.tokens))
        writer.add_tokenizer_model("llama" if self.splitting.sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.splitting.name)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.splitting.sentencepiece:
            writer.add_token_scores(self._scores())
            writer.add_add_space_prefix(self.splitting.space_prefix)
        else:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        self.special.write(writer)

    def _scores(self) -> list[float]:
        """Score each token by minus the rank of its first merge, since llama.cpp joins the highest-scoring pair."""
        ranks: dict[str, int] = {}
        for rank, (left, right) in enumerate(self.merges):
            ranks.setdefault(left + right, rank)
        return [float(-ranks.get(token, len(self.merges))) for token in self.tokens]


def _load(path: Path) -> Tokenizer:
    if not path.is_file():
        raise InputError(f"{path} is missing. Load the tokenizer in transformers and save it there again.")
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{path}: not a valid tokenizer ({error}). Restore the file.") from error


def read_vocabulary(model: Path, rows: int) -> Vocabulary:
    """Return the vocabulary of `model`, whose embedding has `rows` rows."""
    path = model / "tokenizer.json"
    tokenizer = _load(path)
    spec = json.loads(tokenizer.to_str())  # This brings old spellings up to date.
    splitting = recognise(spec, path)
    special = read_special(model, tokenizer)
    merges = spec["model"]["merges"]
    if not merges and not splitting.sentencepiece:
        raise InputError(f"{path} has no merges, and llama.cpp needs one. Train a tokenizer with a larger vocabulary.")

    table = _table(spec)
    if special.image is not None and special.image >= rows:
        del table[special.image]  # Text-only Gemma 3 has this token without a row, and never meets it.
    if max(table) >= rows:
        raise InputError(
            f"{path} has ids up to {max(table)}, and the model has only {rows} rows. Use the model's own tokenizer."
        )
    # An output layer padded to a round size has rows that no token names.
    entries = [table.get(row, (f"[unused row {row}]", TokenType.UNUSED)) for row in range(rows)]
    caveats = list(splitting.caveats)
    if loose := [t["content"] for t in spec["added_tokens"] if t["lstrip"] or t["rstrip"] or t["single_word"]]:
        caveats.append(f"llama.cpp ignores lstrip, rstrip and single_word, which are set on {', '.join(loose[:5])}.")

    if splitting.sentencepiece:
        if special.unknown is not None:
            entries[special.unknown] = (entries[special.unknown][0], TokenType.UNKNOWN)
        # llama.cpp has no way to <unk>: it spells a character that it lacks in byte tokens, and aborts without them.
        present = {spelling for spelling, _ in entries}
        entries += [(spelling, TokenType.BYTE) for spelling in _BYTE_TOKENS if spelling not in present]
        as_bytes = set(_BYTE_TOKENS)
        entries = [(spelling, TokenType.BYTE if spelling in as_bytes else kind) for spelling, kind in entries]
        if len(entries) > rows or not spec["model"]["byte_fallback"]:
            caveats.append(
                "This tokenizer has no full byte fallback: where it gives one <unk> for a character outside its "
                "vocabulary, llama.cpp gives a token per byte."
            )
    tokens, types = [spelling for spelling, _ in entries], [kind for _, kind in entries]
    strips = any(token["rstrip"] for token in spec["added_tokens"]) and set(tokens) >= _PHI3_TOKENS
    return Vocabulary(tokens, types, merges, len(entries) - rows, splitting, special, caveats, strips)


def _table(spec: dict[str, Any]) -> dict[int, tuple[str, TokenType]]:
    table = {row: (spelling, TokenType.NORMAL) for spelling, row in spec["model"]["vocab"].items()}
    for token in spec["added_tokens"]:
        if not token["content"].strip(SPACE) and token["id"] in table:
            continue  # Gemma also lists its runs of spaces here, and llama.cpp would print those as spelt.
        table[token["id"]] = (token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED)
    return table
