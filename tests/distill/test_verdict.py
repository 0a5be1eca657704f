"""A useless student is never called good, no row is lost, and the card and the report say what is true."""

import json
import random
import runpy
from html.parser import HTMLParser

import pytest

from alambique import api
from tests.commands import alambique, sets
from tests.corpora import write_rows
from tests.encoders import requests
from tests.stand_in_teacher import reply, stand_in_teacher

RNG = random.Random(0)
WORDS = ["".join(RNG.choices("abcdefgmnoprstu", k=5)) for _ in range(300)]
TEXTS = [" ".join(RNG.choices(WORDS, k=8)) for _ in range(600)]
QUICK = {"fields.encoder": False, "budget.steps": 5, "fields.width": 16}


def distilled(tmp_path, rows, **keywords):
    return api.distill(
        data=rows, out=tmp_path / "job", overrides=QUICK, **{"minutes": 0.2, "format": "onnx"} | keywords
    )


def rows_of(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def baselines(result):
    return {each["name"]: each["score"] for each in result["baselines"]}


def topical(count):
    return [{"text": f"{text} {TEXTS[n][:17]}", "label": label} for n, (text, label) in enumerate(requests(count))]


def test_copies_of_rows_with_random_answers_score_no_better_than_chance(tmp_path):
    rng = random.Random(1)
    rows = [
        {"prompt": text + sign, "completion": colour}
        for text in TEXTS[:200]
        for colour in rng.choices("abcd")
        for sign in ("", ".", "?", "!")
    ]
    result = distilled(tmp_path, rows)
    assert result["student"]["score"] < 0.45 and not result["good_enough"] and result["confidence"] is None


def test_a_label_that_dominates_is_a_baseline_and_each_recall_is_shown(tmp_path):
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"text": text, "label": "ok" if n % 12 else "fraud"} for n, text in enumerate(TEXTS)]
    )
    printed = alambique("distill", "--data", rows, "--minutes", 0.2, "--out", tmp_path / "job").out
    assert "not clearly better than the commonest answer" in printed and "'fraud' 0% of" in printed


def test_empty_answers_earn_nothing(tmp_path):
    rows = [
        {"prompt": text, "completion": {"artists": [] if n % 8 else [RNG.choice(text.split())]}}
        for n, text in enumerate(TEXTS)
    ]
    result = distilled(tmp_path, rows)
    assert result["student"]["metric"] == "f1" and result["student"]["score"] < 0.3 < 0.7 < result["student"]["exact"]
    assert baselines(result)["the empty answer"] == 0 and not result["good_enough"] and result["confidence"] is None


@pytest.mark.parametrize(
    ("column", "answer", "kind"),
    [
        ("label", "product_category_{:04}".format, "label"),
        ("completion", "SKU-2026-{:06}".format, "text"),
        ("completion", '```json\n{{"customer_id": {}, "priority": "low"}}\n```'.format, "json"),
    ],
)
def test_answers_that_only_look_alike_are_wrong(tmp_path, column, answer, kind):
    result = distilled(tmp_path, [{"text": text, column: answer(n)} for n, text in enumerate(TEXTS[:200])])
    assert (result["kind"], result["student"]["metric"], result["student"]["score"]) == (kind, "accuracy", 0)


@pytest.mark.parametrize(
    ("column", "yes", "no", "learned"),
    [("label", True, False, {"true", "false"}), ("completion", "weather", "", {"weather", ""})],
)
def test_false_and_none_are_learned_and_tested(tmp_path, column, yes, no, learned):
    rows = [{"prompt": row["text"], column: yes if row["label"] == "GetWeather" else no} for row in topical(300)]
    result = distilled(tmp_path, rows)
    assert sum(result["rows"].values()) >= 295 and result["student"]["score"] > 0.9
    assert {row["got"] for row in rows_of(tmp_path / "job" / "predictions.jsonl")} == learned


def test_prose_must_beat_a_copy_of_its_input(tmp_path):
    result = distilled(
        tmp_path, [{"prompt": text, "completion": f"{text[:-5]}{RNG.choice(WORDS)}"} for text in TEXTS[:300]]
    )
    assert result["student"]["metric"] == "chrf" and baselines(result)["a copy of the input"] > 0.8
    assert "a copy of the input" in result["reason"]


def test_a_teacher_s_answers_stay_the_teacher_s_when_they_are_given_as_data(tmp_path):
    truth = {row["text"]: row["label"] for row in topical(200)}
    with stand_in_teacher() as teacher:
        teacher.behave = lambda text, *_: reply(json.dumps({"label": truth[text]}))
        first = distilled(
            tmp_path, [{"text": text} for text in truth], teacher=teacher.url, labels=sorted(set(truth.values()))
        )
    again = api.distill(data=tmp_path / "job" / "labelled.jsonl", out=tmp_path / "again", minutes=0.2)
    assert first["scored_on"] == again["scored_on"] == "agreement"
    assert "a teacher's answers" in (tmp_path / "again" / "release" / "README.md").read_text("utf-8")


class _Tags(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.text = set(), ""

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_the_shipped_file_is_what_is_scored_and_its_threshold_comes_from_the_dev_rows(tmp_path):
    rows = [row | {"label": "<script>x</script>"} if n % 15 == 0 else row for n, row in enumerate(topical(600))]
    valid = [{"text": f"{text} {TEXTS[-n]}", "label": label} for n, (text, label) in enumerate(requests(80, seed=1))]
    result, job = distilled(tmp_path, rows, accuracy=0.7, minutes=5), tmp_path / "job"
    shipped, test = (
        runpy.run_path(str(job / "release" / "predict.py"))["load"](job / "release"),
        rows_of(job / "test.jsonl"),
    )
    found = shipped.predict([row["text"] for row in test])
    assert result["student"]["score"] == sum(
        each.value == row["label"] for each, row in zip(found, test, strict=True)
    ) / len(test)
    assert result["confidence"]["share"] == sum(each.sure for each in found) / len(test) and result["good_enough"]
    threshold = result["confidence"]["threshold"]
    assert threshold in [
        each.confidence for each in shipped.predict([row["text"] for row in rows_of(job / "dev.jsonl")])
    ]
    card, page = (job / "release" / "README.md").read_text("utf-8"), _Tags()
    assert repr(threshold) in card and "teacher" not in card and "The commonest answer" in card
    page.feed((job / "report.html").read_text("utf-8"))
    assert "script" not in page.tags and "<script>x</script>" in page.text
    assert all(part in page.text for part in ("good enough", "against coverage", "its training rows", "worst errors"))
    given = api.distill(data=rows, valid=valid, out=tmp_path / "given", minutes=0.2)
    assert given["student"]["n"] == 80 and given["rows"]["dev"] >= 40


def test_sets_reach_the_reader(tmp_path):
    rows = write_rows(
        tmp_path / "rows.jsonl",
        [{"text": text, "label": ["US", "us"][n % 9 == 0]} for n, text in enumerate(TEXTS[:99])],
    )
    alambique("distill", "--data", rows, "--minutes", 0.2, *sets("data.join_labels=false"), "--out", tmp_path / "job")
    assert set(api.load(tmp_path / "job" / "release").decide(["a"])[0].probabilities) == {"US", "us"}
