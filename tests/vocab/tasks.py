"""A seeded task in Portuguese, orders turned into JSON, and tiny bases to adapt to it. The text is model-written."""

import json
import random

from tokenizers import Tokenizer

from tests.commands import alambique
from tests.corpora import PLACES, THINGS
from tests.release.gguf_models import byte_level, save, sharp_model

TEMPLATE = (
    "{% for m in messages %}<|endoftext|>{{ m.role }}\n{{ m.content }}<|endoftext|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|endoftext|>assistant\n{% endif %}"
)
ACTIONS = {"Compre": "aquisição", "Devolva": "devolução", "Destile": "destilação"}


def orders(count, seed=0):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        verb, thing, place = rng.choice(list(ACTIONS)), rng.choice(THINGS), rng.choice(PLACES)
        name = "".join(rng.choice("bcdfglmnprstv") + rng.choice("aeiouãé") for _ in range(3)).title()
        fields = [{"campo": "descrição", "valor": thing}, {"campo": "destinatário", "valor": name}]
        fields += [{"campo": "localização", "valor": place}] * rng.randrange(2)
        prompt = f"{verb} {thing} para {name} {place if len(fields) > 2 else 'já'}, se não for incômodo."
        answer = json.dumps({"operação": ACTIONS[verb], "campos": fields}, ensure_ascii=False)
        rows.append({"prompt": prompt, "completion": answer})
    return rows


def make_base(folder, kind="qwen3", splitting="qwen2", shard="1GB", dtype="float32", **settings):
    import torch

    tokenizer = byte_level(splitting)
    model = sharp_model(kind, tokenizer, **{"tie_word_embeddings": True, "initializer_range": 0.05} | settings)
    save(folder, model.to(getattr(torch, dtype)), tokenizer, max_shard_size=shard)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\nlanguage: [pt]\n---\n")
    return folder


def adapt(base, data, out, *flags):
    return alambique("vocab", base, "--data", data, "--out", out, "--json", *flags).json


def tokenizer_of(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def macros_of(result):
    return [token["text"] for token in result["new_tokens"] if token["kind"] == "macro"]
