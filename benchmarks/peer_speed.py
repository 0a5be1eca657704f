"""Measure the rows a second that releases answer in bulk, beside spaCy and SetFit. It needs `pip install spacy setfit`.

ROWS is SNIPS's training file. spaCy finds its intents and slots with its default networks, and SetFit its intents
alone, with all-MiniLM-L6-v2. Both train only briefly, since their speed hardly depends on their weights.
"""

import gzip
import json
import random
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import parser

TRAINED_ROWS, TIMED_ROWS = 600, 3000

Answer = Callable[[list[str]], Any]
Rows = list[tuple[str, dict[str, Any]]]


def with_spacy(rows: Rows) -> Answer:
    import spacy
    from spacy.training import Example

    nlp, intents, examples = spacy.blank("en"), {answer["intent"] for _, answer in rows}, []
    for name in ("ner", "textcat"):
        nlp.add_pipe(name)
    for text, answer in rows:
        wanted = nlp.make_doc(text)
        places = ((text.find(slot["value"]), slot) for slot in answer["slots"])
        spans = (wanted.char_span(start, start + len(slot["value"]), slot["name"]) for start, slot in places)
        wanted.ents = spacy.util.filter_spans(filter(None, spans))
        wanted.cats = {intent: float(intent == answer["intent"]) for intent in intents}
        examples.append(Example(nlp.make_doc(text), wanted))
    optimizer = nlp.initialize(lambda: examples)
    for batch in spacy.util.minibatch(examples, 16):
        nlp.update(batch, sgd=optimizer)
    return lambda texts: list(nlp.pipe(texts))


def with_setfit(rows: Rows) -> Answer:
    from setfit import SetFitModel

    model = SetFitModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    model.model_head.fit(model.encode([text for text, _ in rows]), [answer["intent"] for _, answer in rows])
    return model.predict


def main() -> None:
    options = parser(__doc__)
    options.add_argument("rows", type=Path)
    options.add_argument("releases", type=Path, nargs="+")
    arguments = options.parse_args()
    lines = random.Random(0).sample(gzip.decompress(arguments.rows.read_bytes()).splitlines(), TIMED_ROWS)
    rows = [(row["prompt"], json.loads(row["completion"])) for row in map(json.loads, lines)]
    contenders = {"spaCy": with_spacy(rows[:TRAINED_ROWS]), "SetFit": with_setfit(rows[:TRAINED_ROWS])}
    for release in arguments.releases:
        contenders[str(release)] = runpy.run_path(str(release / "predict.py"))["load"](release).predict
    for name, answer in contenders.items():
        answer([text for text, _ in rows[:50]])
        started = time.perf_counter()
        answer([text for text, _ in rows])
        print(f"{name}: {len(rows) / (time.perf_counter() - started):,.0f} rows a second", flush=True)


if __name__ == "__main__":
    main()
