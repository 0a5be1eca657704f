"""The rows that `label` is given in these tests, and what it should write."""

import json

from tests.stand_in_teacher import extracted, sentences

TEXTS = sentences(40)


def rows_of(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def expected(texts=TEXTS):
    return [
        {"id": TEXTS.index(text), "text": text, "completion": extracted(text), "answer_origin": "teacher"}
        for text in texts
    ]
