"""Seeded, Portuguese-looking text and a tiny recipe, for tests that train for real."""

import json
import random

SUBJECTS = ["A menina", "O capitão", "João", "A avó", "O irmão", "Conceição", "O médico", "A professora"]
VERBS = ["encontrou", "vendeu", "não viu", "lembrará", "destilou", "comprou", "esqueceu", "levou"]
THINGS = ["o alambique", "três maçãs", "a canção", "um pão", "a cachaça", "o violão", "42 limões", "o café"]
PLACES = ["na praça", "em São Paulo", "à noite", "no sertão", "de manhã", "perto do açude"]

TINY_RECIPE = """
format = 1
[model]
hidden = 32
layers = 2
heads = 2
kv_heads = 1
ffn = 64
[tokenizer]
vocab_size = 384
[data]
context = 32
valid_tokens = 300
[train]
batch = 4
valid_steps = 20
precision = "fp32"
device = "cpu"
[budget]
steps = 8
"""


def sentence(rng):
    return " ".join(rng.choice(words) for words in (SUBJECTS, VERBS, THINGS, PLACES)) + "."


def documents(count, seed=0, sentences=6):
    rng = random.Random(seed)
    return [" ".join(sentence(rng) for _ in range(sentences)) for _ in range(count)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path
