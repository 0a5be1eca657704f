"""Tiny encoders with random weights, and a task that they can learn in a second."""

import csv
import random
import string

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import BertConfig, BertModel, ModernBertConfig, ModernBertForMaskedLM, PreTrainedTokenizerFast

TOPICS = {
    "play_music": ["song", "album", "jazz", "guitar"],
    "GetWeather": ["rain", "snow", "sunny", "forecast"],
    "book table": ["dinner", "lunch", "restaurant", "waiter"],
    "pay_bill": ["invoice", "debt", "rent", "fee"],
}
FILLERS = ["please", "now", "the", "today", "my", "some", "for", "me", "again", "soon"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]


def word_pieces():
    words = [*(word for each in TOPICS.values() for word in each), *FILLERS]
    words += ["play", "music", "get", "weather", "book", "table", "pay", "bill"]
    letters = string.ascii_lowercase + string.digits
    pieces = [*SPECIAL, *words, *letters, *string.punctuation, *(f"##{letter}" for letter in letters)]
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.enable_truncation(8)  # as sentence encoders ship
    return tokenizer


def write_encoder(folder, kind):
    tokenizer = word_pieces()
    shape = {"vocab_size": tokenizer.get_vocab_size(), "hidden_size": 32, "num_attention_heads": 2, "pad_token_id": 0}
    shape |= {"intermediate_size": 64, "max_position_embeddings": 128}
    torch.manual_seed(0)
    if kind == "bert":
        model = BertModel(BertConfig(**shape, num_hidden_layers=1))
    else:  # a layer of each kind, and a head that is of no use here
        ids = {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
        model = ModernBertForMaskedLM(ModernBertConfig(**shape, **ids, num_hidden_layers=2, local_attention=8))
    model.save_pretrained(folder)
    names = dict(zip(("pad_token", "unk_token", "cls_token", "sep_token"), SPECIAL, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return folder


def requests(count, seed=0):
    rng, found = random.Random(seed), []
    for index in range(count):
        label = list(TOPICS)[index % len(TOPICS)]
        words = [rng.choice(TOPICS[label]), *rng.choices(FILLERS, k=rng.randint(2, 5))]
        found.append((" ".join(rng.sample(words, len(words))), label))
    return found


def write_labelled(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path
