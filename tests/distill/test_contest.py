"""Which students compete, which wins, and that the job resumes."""

import json
import runpy
from dataclasses import replace

import pytest

from alambique import api
from alambique.config.loading import read_table
from alambique.distill import contest, shipping
from alambique.errors import InputError
from alambique.fields.locating import Text
from alambique.fields.planning import learn_plan
from alambique.models.derived import Inheritance
from alambique.recipes.builtin import builtin_file
from alambique.release.licence_texts import recognise, standard_text
from alambique.release.licences import choose_licence
from alambique.students import fields
from alambique.students.field_settings import Load
from alambique.students.protocol import Candidate, Standing, Wishes
from alambique.task.example import read_examples
from tests.commands import alambique, refused, sets, summary_of
from tests.corpora import write_rows
from tests.distill.test_verdict import TEXTS, rows_of, topical
from tests.encoders import write_encoder
from tests.orders import orders
from tests.stand_in_teacher import answered, extracted, sentences

NOISY = [row | {"label": "pay_bill"} if n % 7 == 0 else row for n, row in enumerate(topical(400))]


def names(result):
    return [each["name"].split()[0] for each in result["candidates"]]


def test_the_default_path_for_labels_ends_in_an_onnx_file_that_decides(minilm, tmp_path):
    overrides = {
        "budget.steps": 30,
        "contest.hard": 0,
        "contest.easy": 0,
    }  # The larger encoder would be a long download.
    result = api.distill(data=NOISY, out=tmp_path / "job", minutes=1, overrides=overrides)
    assert names(result) == ["linear", "network"] and result["student"]["file"].endswith("model.onnx")
    network = tmp_path / "job" / ("student" if result["candidates"][1]["chosen"] else "candidates/network")
    assert summary_of(network)["base"] == "sentence-transformers/all-MiniLM-L6-v2" and result["student"]["score"] > 0.75
    choice, _, _ = runpy.run_path(f"{result['release']}/decide.py")["load"](result["release"]).decide(
        "will it rain today"
    )
    assert choice == "GetWeather"
    alambique("verify", result["release"])


@pytest.mark.parametrize("recipe", [*fields.SMALL, *fields.LARGE, fields.LARGE_FOR_LABELS])
def test_a_student_of_each_default_encoder_has_a_licence(minilm, recipe, tmp_path):
    base = fields.resolve(read_table(builtin_file(recipe))["model"]["base"])  # This fetches no weights.
    Inheritance(base).write(tmp_path, "A student", "It was trained.", "")
    licence = choose_licence(tmp_path, None)
    assert recognise(licence.text) == licence.id and b"the authors of this model" not in licence.text


def test_a_base_without_a_licence_s_text_is_refused_before_training(tmp_path):
    base = write_encoder(tmp_path / "base", "bert")
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    command = "distill", "--data", write_rows(tmp_path / "rows.jsonl", NOISY), "--base", base, "--out", tmp_path / "job"
    assert "--license FILE" in refused(*command) and not (tmp_path / "job").exists()
    (tmp_path / "terms").write_bytes(standard_text("mit"))
    alambique(*command, "--license", tmp_path / "terms", *sets("budget.steps=2"))


def test_a_task_that_the_linear_student_solves_ends_there(tmp_path):
    assert names(api.distill(data=topical(400), out=tmp_path / "job")) == ["linear"]


def test_without_the_hub_the_network_learns_from_words(tmp_path, monkeypatch, caplog):
    resolve = fields.resolve

    def offline(spec):
        if "@" in spec:
            raise InputError("the Hub cannot be reached.")
        return resolve(spec)

    monkeypatch.setattr(fields, "resolve", offline)
    rows = write_rows(tmp_path / "rows.jsonl", NOISY)
    done = alambique("distill", "--data", rows, *sets("budget.steps=5"), "--out", tmp_path / "job", "--json")
    assert names(done.json) == ["linear", "network"] and "train field-words" in done.err and "cannot be had" in done.err


def test_under_a_size_the_best_student_teaches_a_tiny_one_on_unanswered_rows_too(tmp_path):
    rows = [*orders(200), *({"prompt": row["prompt"]} for row in orders(90, unseen=True))]
    base, overrides = write_encoder(tmp_path / "base", "bert"), {"budget.steps": 30, "fields.swapped_rows": 0}
    rows = [
        row | {"completion": row["completion"].replace("true", "false")} if n % 5 == 0 and "completion" in row else row
        for n, row in enumerate(rows)
    ]
    result = api.distill(data=rows, base=base, size=1.5e5, out=tmp_path / "job", overrides=overrides)
    tiny = tmp_path / "job" / ("student" if result["candidates"][2]["chosen"] else "candidates/tiny")
    assert names(result) == ["linear", "network", "tiny"] and not result["candidates"][1]["chosen"]
    assert summary_of(tiny)["parameters"] <= 1.5e5 and summary_of(tiny)["teacher"] == "network"
    assert summary_of(tiny)["sources"]["corpus"]["rows"] == result["rows"]["train"] + len(
        rows_of(tmp_path / "job" / "unanswered.jsonl")
    )


def test_answers_that_no_span_or_label_gives_bring_in_the_generator(tmp_path):
    rows = [{"prompt": text, "completion": {"code": text[:5][::-1] + text[6:9]}} for text in TEXTS[:100]]
    result = api.distill(data=rows, size=1e5, out=tmp_path / "job", overrides={"budget.steps": 2})
    assert names(result)[-1] == "generator" and not result["good_enough"]


def test_under_format_gguf_a_field_student_answers_the_other_rows_for_the_generator(tmp_path):
    rows = [*answered(sentences(100)), *({"prompt": text} for text in sentences(200)[100:])]
    overrides = {"budget.steps": 2, "data.swap": 0}
    result = api.distill(data=rows, format="gguf", size=1e5, out=tmp_path / "job", overrides=overrides)
    taught = rows_of(tmp_path / "job" / "candidates" / "taught.jsonl")
    assert names(result) == ["linear", "generator"] and result["student"]["file"].endswith(".gguf")
    assert len(taught) > 80 and all(row["completion"] == extracted(row["prompt"]) for row in taught)
    assert "taught.jsonl" in (tmp_path / "job" / "student" / "recipe.toml").read_text("utf-8")


def test_an_encoder_of_another_family_makes_a_decision_model_that_spreads_labels(tmp_path):
    rows = [*topical(100), *({"text": row["text"]} for row in topical(170)[100:])]
    base, overrides = write_encoder(tmp_path / "base", "modernbert"), {"budget.steps": 2, "train.batch": 4}
    result = api.distill(data=rows, base=base, out=tmp_path / "job", overrides=overrides)
    assert names(result) == ["decision", "decision-spread"] and result["student"]["file"].endswith("model.onnx")
    assert 55 <= len(rows_of(tmp_path / "job" / "candidates" / "spread.jsonl")) < 70
    assert "not labels" in refused(
        "distill", "--data", write_rows(tmp_path / "o.jsonl", orders(50)), "--base", base, "--out", tmp_path / "no"
    )


def test_a_file_that_loses_accuracy_is_made_again_with_more_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "ROUNDING_LOSS", -1)  # Every file then scores too little.
    result = api.distill(
        data=answered(sentences(30)), format="gguf", size=1e5, out=tmp_path / "job", overrides={"budget.steps": 2}
    )
    assert [file.name for file in (tmp_path / "job" / "release").glob("*.gguf")] == ["job-F16.gguf"]
    assert result["student"]["file"].endswith("job-F16.gguf")


def test_more_rows_than_the_minutes_allow_are_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(contest, "FEWEST_BYTES", 0)
    monkeypatch.setattr(contest, "BYTES_A_SECOND", 1000)
    result = api.distill(data=topical(600), minutes=0.25, out=tmp_path / "job")
    sample = rows_of(tmp_path / "job" / "candidates" / "sample.jsonl")
    assert 100 < len(sample) < result["rows"]["train"] / 2 and result["student"]["score"] > 0.9
    assert "sample.jsonl" in (tmp_path / "job" / "student" / "recipe.toml").read_text("utf-8")


def test_an_interrupted_contest_keeps_its_candidates(tmp_path, monkeypatch):
    command = (
        "distill",
        "--data",
        write_rows(tmp_path / "rows.jsonl", NOISY),
        *sets("fields.encoder=false", "budget.steps=5"),
    )
    train, runs = contest.train, []

    def interrupted(request, out, *more):
        runs.append(out.name)
        if runs == ["linear", "network"]:
            raise KeyboardInterrupt
        return train(request, out, *more)

    monkeypatch.setattr(contest, "train", interrupted)
    alambique(*command, "--out", tmp_path / "job", expect=75)
    alambique("release", tmp_path / "job" / "candidates" / "linear", "--version", "0.0.1", "--out", tmp_path / "early")
    done = alambique(*command, "--out", tmp_path / "job", "--json")
    assert runs == ["linear", "network", "network"]
    moved = (tmp_path / "job").rename(tmp_path / "moved")
    assert alambique(*command, "--out", moved, "--json").json == json.loads(
        done.out.replace(f"{tmp_path}/job", str(moved))
    )


@pytest.mark.parametrize(
    ("larger", "winner"),
    [((0.901, None), 10), ((0.91, None), 99), ((0.9, 0.2), 99), ((0.89, 0.2), 99), ((0.91, 0.295), 10)],
)
def test_of_two_that_tie_the_smaller_wins(larger, winner):
    candidate = Candidate("a", "fields", "field-linear", {})
    standings = [Standing(candidate, 0.9, 10, loss=0.3), Standing(candidate, larger[0], 99, loss=larger[1])]
    assert contest.best_of(standings, 500).parameters == winner and contest.best_of(standings, 6).parameters == 99


@pytest.mark.parametrize(("score", "winner"), [(0.89, "self-taught"), (0.85, "network")])
def test_a_self_taught_network_replaces_its_teacher_unless_dev_is_clearly_against_it(score, winner):
    first = Candidate("network", "fields", "field-student", {})
    second = Candidate("self-taught", "fields", "field-student", {}, teacher="job/candidates/network")
    assert contest.best_of([Standing(first, 0.9, 10), Standing(second, score, 11)], 400).candidate.name == winner


def test_unanswered_rows_teach_a_network_of_labels_through_their_neighbours(minilm, tmp_path):
    rows = [*NOISY[:200], *({"text": row["text"]} for row in NOISY[200:])]
    result = api.distill(
        data=rows, out=tmp_path / "job", overrides={"budget.steps": 30, "contest.hard": 0, "contest.easy": 0}
    )
    assert names(result) == ["linear", "network", "self-taught"] and result["student"]["score"] > 0.7
    run = tmp_path / "job" / ("student" if result["candidates"][2]["chosen"] else "candidates/self-taught")
    assert summary_of(run)["sources"]["corpus"]["rows"] > result["rows"]["train"] + 100


@pytest.mark.parametrize(("few_rows", "large"), [(2000, ["large-network"]), (0, [])])
def test_few_rows_of_english_labels_get_the_large_encoder_too(minilm, few_rows, large, tmp_path, monkeypatch):
    monkeypatch.setattr(fields, "LARGE_FOR_LABELS", fields.SMALL[0])  # The real one would be a long download.
    overrides = {"budget.steps": 5, "contest.hard": 0, "contest.few_rows": few_rows, "contest.few_rows_a_label": 0}
    rows = [*NOISY[:300], *({"text": row["text"]} for row in NOISY[300:])]
    result = api.distill(data=rows, out=tmp_path / "job", overrides=overrides | {"contest.decision_rows_a_label": 0})
    assert names(result) == ["linear", "network", *large, "self-taught"]


@pytest.mark.parametrize("count", [300, 3000])
@pytest.mark.parametrize("copied", [1.0, 0.5])
def test_rows_are_swapped_only_if_their_spans_can_change_alone(count, copied, tmp_path):
    cities = [f"Vila {n}" for n in range(300)]
    answers = [{"city": city if n < 300 * copied else "capital", "odd": n % 2 > 0} for n, city in enumerate(cities)]
    plan = learn_plan([(Text(f"To {city}."), answer) for city, answer in zip(cities, answers, strict=True)], "json")
    rows = read_examples(str(write_rows(tmp_path / "rows.jsonl", orders(5))))
    load = replace(Load.of(rows, plan, 0.5, Wishes(1).contest), rows=count)
    assert plan.tags and (load.practice[1] > 0) == (copied == 1)


def test_the_contest_s_own_keys_are_checked_before_any_work(tmp_path):
    command = "distill", "--data", write_rows(tmp_path / "rows.jsonl", NOISY), "--out", tmp_path / "job"
    assert "Did you mean contest.solved?" in refused(*command, *sets("contest.solve=1"))
    assert "contest.solved should be less" in refused(*command, *sets("contest.solved=7"))
    assert not (tmp_path / "job").exists()
    assert names(alambique(*command, *sets("contest.solved=0.1"), "--json").json) == ["linear"]
