"""The peer that most people would try first: TF-IDF with a linear SVM for each label, and a CRF for spans.

It uses scikit-learn and CRFsuite, and nothing of Alambique. An answer is a bag of (field, value) pairs.
"""

import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence

import pycrfsuite
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_union
from sklearn.svm import LinearSVC

Bag = Counter[tuple[str, str]]
WORD = re.compile(r"\w+|[^\w\s]")
SPAN_SHARE, SEVERAL_MARGIN = 0.8, -0.25


def answer(texts: Sequence[str], answers: Sequence[Bag], questions: Sequence[str]) -> list[Bag]:
    values, copied, repeats = defaultdict(list), Counter(), set()
    for text, bag in zip(texts, answers, strict=True):
        repeats |= {field for field, count in Counter(field for field, _ in bag.elements()).items() if count > 1}
        for field, value in bag:
            values[field].append(value)
            copied[field] += value in text
    spans = {field for field in values if copied[field] >= SPAN_SHARE * len(values[field])}
    found = _tagged(texts, answers, questions, spans, repeats) if spans else [Bag() for _ in questions]
    if labels := sorted(values.keys() - spans):
        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
        features = make_union(
            words, TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, min_df=2)
        )
        known, asked = features.fit_transform(texts), features.transform(questions)
    for field in labels:
        if field in repeats:
            for value in sorted(set(values[field])):
                model = LinearSVC(C=0.5).fit(known, [(field, value) in bag for bag in answers])
                for bag, margin in zip(found, model.decision_function(asked), strict=True):
                    bag.update([(field, value)] * bool(margin > SEVERAL_MARGIN))
            continue
        wanted = [next((value for name, value in bag if name == field), "") for bag in answers]
        for bag, value in zip(found, LinearSVC(C=0.5).fit(known, wanted).predict(asked), strict=True):
            bag.update([(field, str(value))] * bool(value))
    return found


def _features(text: str) -> list[dict[str, str]]:
    words = WORD.findall(text)
    shapes = [
        "".join("0" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in w) for w in words
    ]
    shapes, lower = (
        ["", *(re.sub(r"(.)\1+", r"\1", each) for each in shapes), ""],
        ["", "", *map(str.lower, words), "", ""],
    )
    return [
        {f"word{n}": lower[at + n] for n in range(5)}
        | {f"shape{n}": shapes[at + n] for n in range(3)}
        | {f"pair{n}": " ".join(lower[at + n : at + n + 2]) for n in (1, 2)}
        | {"prefix": lower[at + 2][:3], "suffix": lower[at + 2][-3:], "bias": ""}
        for at in range(len(words))
    ]


def _tagged(
    texts: Sequence[str], answers: Sequence[Bag], questions: Sequence[str], spans: set[str], repeats: set[str]
) -> list[Bag]:
    trainer = pycrfsuite.Trainer("pa", {"max_iterations": 15, "feature.possible_transitions": True}, verbose=False)
    for text, bag in zip(texts, answers, strict=True):
        bounds = [word.span() for word in WORD.finditer(text)]
        tags = ["O"] * len(bounds)
        for field, value in sorted(
            (pair for pair in bag.elements() if pair[0] in spans), key=lambda pair: -len(pair[1])
        ):
            for match in re.finditer(rf"(?<!\w){re.escape(value)}(?!\w)", text):
                inside = [at for at, (start, end) in enumerate(bounds) if start < match.end() and end > match.start()]
                if inside and all(tags[at] == "O" for at in inside):
                    tags[inside[0] : inside[-1] + 1] = [f"B{field}"] + [f"I{field}"] * (len(inside) - 1)
                    break
        trainer.append(_features(text), tags)
    with tempfile.TemporaryDirectory() as folder:
        trainer.train(f"{folder}/crf")
        (tagger := pycrfsuite.Tagger()).open(f"{folder}/crf")
    found = []
    for text in questions:
        pieces, before = [], "O"
        for word, tag in zip(WORD.finditer(text), tagger.tag(_features(text)), strict=True):
            if tag[0] == "I" and tag[1:] == before[1:]:
                pieces[-1][2] = word.end()
            elif tag != "O" and (tag[1:] in repeats or all(tag[1:] != piece[0] for piece in pieces)):
                pieces.append([tag[1:], *word.span()])
            else:
                tag = "O"
            before = tag
        found.append(Bag((field, text[start:end]) for field, start, end in pieces))
    return found
