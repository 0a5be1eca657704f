"""Compare rows that `choose_rows` picks with a random sample, for a stand-in teacher that is wrong on 8% of them.

    python benchmarks/choosing_rows.py TRAIN TEST [--requests 1500] [--encoder sentence-transformers/all-MiniLM-L6-v2]

Both files hold texts with their labels. The student is a logistic regression on the encoder's mean vectors.
"""

import argparse
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoTokenizer

from alambique.runtime.prediction import Prediction
from alambique.task.example import Example, read_examples
from alambique.teacher.choosing import Predict, choose_rows, scores_of
from alambique.teacher.labelling import TeacherOptions, label_rows, open_labeller

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.stand_in_teacher import reply, stand_in_teacher

WRONG_SHARE = 0.08
DEV_ROWS = 150


@torch.inference_mode()
def embed(texts: set[str], encoder: str) -> dict[str, np.ndarray]:
    tokenizer, model = AutoTokenizer.from_pretrained(encoder), AutoModel.from_pretrained(encoder)
    ordered, vectors = sorted(texts, key=lambda text: (len(text), text)), []
    for start in range(0, len(ordered), 64):
        batch = tokenizer(ordered[start : start + 64], padding=True, truncation=True, return_tensors="pt")
        summed = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        vectors += list(torch.nn.functional.normalize(summed).numpy())
    return dict(zip(ordered, vectors, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--requests", type=int, default=1500)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    rows, test, rng = read_examples(options.train), read_examples(options.test), random.Random(0)
    vectors = embed({row.prompt.text for row in (*rows, *test)}, options.encoder)
    labels = sorted({row.answer or "" for row in rows})
    rng.shuffle(rows)
    said = {
        row.prompt.text: rng.choice([each for each in labels if each != row.answer])
        if rng.random() < WRONG_SHARE
        else row.answer
        for row in rows
    }

    def fit(examples: list[Example]) -> Predict:
        model = LogisticRegression(C=10, max_iter=200)
        model.fit([vectors[row.prompt.text] for row in examples], [row.answer for row in examples])

        def predict(texts: list[str]) -> list[Prediction]:
            found = model.predict_proba([vectors[text] for text in texts])
            margins = np.diff(np.sort(found)[:, -2:])[:, 0]
            return list(map(Prediction, model.classes_[found.argmax(1)].tolist(), margins.tolist()))

        return predict

    unanswered = [replace(row, answer=None) for row in rows]
    with stand_in_teacher() as server, tempfile.TemporaryDirectory() as folder:
        server.behave, out = lambda text, *_: reply(said[text]), Path(folder) / "labelled.jsonl"
        teacher = TeacherOptions(server.url, labels=dict.fromkeys(labels, ""), max_requests=options.requests)
        with open_labeller(teacher, [], out) as labeller:
            dev = label_rows(labeller, unanswered[:DEV_ROWS], [], out)[0]
            choice = choose_rows(labeller, unanswered[DEV_ROWS:], fit, dev=dev)
            chosen = label_rows(labeller, choice.rows, [], out)[0]
    drawn = [replace(row, answer=said[row.prompt.text]) for row in rows[DEV_ROWS:]]
    samples = [
        ("chosen", chosen),
        ("random", drawn[: len(chosen)]),
        ("random", drawn[: 2 * options.requests - DEV_ROWS]),
    ]
    for name, sample in samples:
        score = scores_of(fit(sample), test, "label").mean()
        print(f"{name}: {len(sample) + DEV_ROWS:,} requests, {score:.1%} on the test file")


if __name__ == "__main__":
    main()
