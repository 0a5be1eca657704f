"""Train and store a byte-level BPE that splits text as llama.cpp's `qwen2` does, so that both give the same ids."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

END_TOKEN = "<|endoftext|>"
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SAMPLE_SPAN = 20_000  # BPE training is quadratic in the length of a word, and a blob without spaces is one word

log = logging.getLogger(__name__)


def train_tokenizer(texts: Iterable[str], vocab_size: int, quiet: bool = False) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN2_SPLIT), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    spans = (text[start : start + SAMPLE_SPAN] for text in texts for start in range(0, len(text), SAMPLE_SPAN))
    tokenizer.train_from_iterator(spans, trainer)
    if (size := tokenizer.get_vocab_size()) < vocab_size and not quiet:
        log.info("The text is small: it supports a vocabulary of %s tokens, not %s.", f"{size:,}", f"{vocab_size:,}")
    return tokenizer


def shrunk(tokenizer: Tokenizer, size: int) -> Tokenizer:
    """Return what training would have given at `size`, which is the same merges in the same order, but fewer."""
    layout = json.loads(tokenizer.to_str())
    model = layout["model"]
    ids = model["vocab"]
    beyond = next((n for n, pair in enumerate(model["merges"]) if ids["".join(pair)] >= size), None)
    model |= {"vocab": {token: index for token, index in ids.items() if index < size}}
    model["merges"] = model["merges"][:beyond]
    return Tokenizer.from_str(json.dumps(layout))


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, str]:
    # The generic class keeps tokenizer.json's pipeline; a model's own class would rebuild it on loading.
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_TOKEN, "pad_token": END_TOKEN}
    config_text = json.dumps(config | {"model_input_names": ["input_ids", "attention_mask"]}, indent=2) + "\n"
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": config_text}


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in tokenizer_files(tokenizer).items():
        (folder / name).write_bytes(text.encode())
