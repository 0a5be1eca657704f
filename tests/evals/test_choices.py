import csv
import json
import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from alambique.backends.loaded import LoadedModel
from alambique.evals.likelihood import option_likelihoods
from alambique.evals.tasks.questions import Question, read_questions
from alambique.models.resolve import resolve
from alambique.task.bootstrap import wilson_interval
from tests.commands import alambique, refused
from tests.corpora import PLACES, SUBJECTS, THINGS, VERBS, write_rows

ASKED, OPTIONS = "Qual é a capital?", ["Belém", "Brasília", "Goiânia"]
LABELLED = [{"label": label, "text": text} for label, text in zip("ABC", OPTIONS, strict=True)]
LAYOUTS = {
    "llm-foundry": {"query": ASKED, "choices": OPTIONS, "gold": 1},
    "enem": {"question": ASKED, "alternatives": OPTIONS, "label": "B", "description": []},
    "oab": {
        "question": ASKED,
        "choices": {"text": OPTIONS, "label": list("ABC")},
        "answerKey": "B",
        "nullified": False,
    },
    "arc numbered": {"question": ASKED, "choices": {"text": OPTIONS, "label": list("123")}, "answerKey": "2"},
    "arc release": {"question": {"stem": ASKED, "choices": LABELLED}, "answerKey": "B"},
    "mmlu": {"question": ASKED, "choices": OPTIONS, "answer": 1},
    "hellaswag": {"ctx": ASKED, "endings": OPTIONS, "label": "1"},
    "okapi": {"instruction": ASKED, "answer": "B"} | {f"option_{k}": o for k, o in zip("abc", OPTIONS, strict=True)},
    "by text": {"Pergunta": ASKED, "Opções": OPTIONS, "Resposta": "Brasília"},
    "lettered": {"enunciado": ASKED, "alternativas": dict(zip("abc", OPTIONS, strict=True)), "gabarito": "(b)"},
    "columns": {"question": ASKED, "A": OPTIONS[0], "B": OPTIONS[1], "C": OPTIONS[2], "D": "", "answer": "B"},
}


def exam(count=24):
    """The right option follows the corpus's grammar, and the others do not."""
    rows = []
    for index in range(count):
        options = [f"{PLACES[index % 6]} {VERBS[index % 5]}", f"{SUBJECTS[index % 7]} {SUBJECTS[index % 3]}"]
        options.insert(index % 3, f"{THINGS[index % 7]} {PLACES[index % 5]}")
        rows.append({"query": f"{SUBJECTS[index % 8]} {VERBS[index // 8]}", "choices": options, "gold": index % 3})
    return rows


def plain_likelihood(model, stem, option):
    with torch.no_grad():
        logs = model(torch.tensor([stem + option])).logits[0].double().log_softmax(-1)
    return sum(float(logs[len(stem) - 1 + place, token]) for place, token in enumerate(option))


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_layouts_give_the_same_question(tmp_path, layout, suffix):
    row, file = LAYOUTS[layout], tmp_path / f"prova.{suffix}"
    if suffix == "jsonl" or layout == "arc release":
        file = write_rows(tmp_path / "prova.jsonl", [row])
    else:
        with file.open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream, delimiter=";").writerows([list(row), list(row.values())])
    assert read_questions(str(file)) == [Question(ASKED, OPTIONS, 1)]


def test_story_cloze_assin_and_enem_figures(tmp_path):
    story = {f"input_sentence_{n}": f"S{n}." for n in range(1, 5)} | {
        "sentence_quiz1": "Um.",
        "sentence_quiz2": "Dois.",
    }
    stories = write_rows(tmp_path / "s.jsonl", [story | {"answer_right_ending": 1}] * 2)
    assert read_questions(str(stories))[0] == Question("S1. S2. S3. S4.", ["Um.", "Dois."], 0)
    pairs = [{"premise": "Chove.", "hypothesis": "Há água.", "entailment_judgment": label} for label in (1, 0)]
    found = read_questions(str(write_rows(tmp_path / "a.jsonl", pairs)))
    assert [question.options[question.right] for question in found] == ["Sim", "Não"]
    pictured = {"question": "Veja [[placeholder]].", "alternatives": ["[[placeholder]]", "não"], "label": "A"}
    file = write_rows(tmp_path / "e.jsonl", [pictured | {"description": [r"um mapa \1", "um rio"]}])
    assert read_questions(str(file)) == [Question(r"Veja um mapa \1.", ["um rio", "não"], 0)]


def test_mmlu_csv_has_no_header(tmp_path):
    (tmp_path / "m.csv").write_text('"Quanto é 1, mais 1?",1,2,3,3,B\nE 2 mais 2?,4,5,6,7,A\n', encoding="utf-8")
    found = read_questions(str(tmp_path / "m.csv"))
    assert found == [Question("Quanto é 1, mais 1?", list("1233"), 1), Question("E 2 mais 2?", list("4567"), 0)]


@given(st.lists(st.integers(0, 3), max_size=8), st.sampled_from(["zero", "one", "letter", "text"]))
def test_a_files_answers_are_read_one_way_even_among_numeric_choices(tmp_path_factory, rights, style):
    rights, options = [0, 3, *rights], ["3", "10", "1", "7"]
    keys = {"zero": range(4), "one": range(1, 5), "letter": "ABCD", "text": options}[style]
    rows = [{"question": "Quanto?", "choices": options, "answer": keys[right]} for right in rights]
    file = write_rows(tmp_path_factory.mktemp("keys") / "q.jsonl", rows)
    assert [question.right for question in read_questions(str(file))] == rights


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"gold": 7}, "names none of the 3 choices"),
        ({"gold": None}, "has no answer"),
        ({"choices": ["só"]}, "2 to 1,000 choices"),
        ({"choices": 5}, "are not a list"),
        ({"query": ["a"]}, "not text"),
        ({"choices": None}, "no choices"),
        ({"choices": None, "premise": "Chove.", "hypothesis": "Há água."}, "may mean either answer"),
    ],
)
def test_a_bad_question_is_named_by_its_line(trained, tmp_path, change, words):
    file = write_rows(tmp_path / "q.jsonl", [*exam(3), exam(1)[0] | change])
    error = refused("eval", trained, "--choices", file)
    assert "line 4" in error and words in error


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("qwen3", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4}), ("gemma2", {"final_logit_softcapping": 1.0})],
)
def test_options_that_share_a_pass_score_as_they_do_alone(trained, tmp_path, kind, settings):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    shape |= {"intermediate_size": 32, "head_dim": 16, "vocab_size": 384, "max_position_embeddings": 64}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **shape, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    resolve(str(trained)).vocabulary.save(tmp_path)
    random = np.random.default_rng(0)

    def ids(most):
        return random.integers(1, 384, random.integers(1, most)).tolist()

    trees = [(ids(20), [ids(6) for _ in range(random.integers(2, 6))]) for _ in range(7)]
    for found, (stem, options) in zip(
        option_likelihoods(LoadedModel(resolve(str(tmp_path))), trees), trees, strict=True
    ):
        assert found == pytest.approx([plain_likelihood(model, stem, option) for option in options], abs=1e-3)


def test_accuracy_is_transformers_own_and_nothing_is_dropped_in_silence(trained, tmp_path):
    rows = exam()
    odd = [rows[0] | {"gold": "Anulado"}, rows[0] | {"query": "João levou " * 99}]
    arguments = "eval", trained, "--choices", write_rows(tmp_path / "q.jsonl", rows + odd)
    (result,) = alambique(*arguments, "--json").json["results"]
    model = transformers.AutoModelForCausalLM.from_pretrained(trained / "model")
    encode = transformers.AutoTokenizer.from_pretrained(trained / "model").encode
    scores = [[plain_likelihood(model, encode(r["query"]), encode(f" {o}")) for o in r["choices"]] for r in rows]
    assert result["accuracy"] == np.mean(np.argmax(scores, 1) == [row["gold"] for row in rows]) > 0.7
    assert (result["n"], result["chance"]) == (24, pytest.approx(1 / 3))
    assert result["skipped"] == {"annulled": 1, "too long": 1}
    assert "1 annulled, not scored; 1 too long, not scored" in alambique(*arguments).out


def test_an_exam_that_is_too_long_costs_no_other_result(trained, corpus, tmp_path):
    file = write_rows(tmp_path / "q.jsonl", [exam(1)[0] | {"query": "João levou " * 99}])
    assert "every item is too long" in refused("eval", trained, "--choices", file)
    arguments = "eval", trained, "--text", corpus, "--choices", file, "--limit", 1
    text, choices = alambique(*arguments, "--json").json["results"]
    assert (text["n"], choices["accuracy"], choices["skipped"]) == (1, None, {"too long": 1})
    assert "1 too long, not scored" in alambique(*arguments).out


def test_shots_give_way_to_the_context_and_say_so(trained, tmp_path):
    file = write_rows(tmp_path / "q.jsonl", exam())
    one, many = (alambique("eval", trained, "--choices", file, "--shots", n, "--json").json for n in (1, 20))
    assert (one["results"][0]["remarks"], one["results"][0]["shots"]) == ({}, 1)
    assert list(many["results"][0]["remarks"].values()) == [24]
    assert "need 25 different items" in refused("eval", trained, "--choices", file, "--shots", 24)
    assert "--shots goes with --choices or --answers" in refused("eval", trained, "--text", file, "--shots", 1)


def test_a_suite_gives_the_chance_corrected_mean_and_compares_every_task(trained, tiny_recipe, corpus, tmp_path):
    other = tmp_path / "novato"
    alambique("train", tiny_recipe, "--data", corpus, "--steps", 1, "--out", other)
    write_rows(tmp_path / "provas" / "q.jsonl", exam())
    write_rows(tmp_path / "provas" / "w.jsonl", [f"{subject} vendeu um pão em São Paulo." for subject in SUBJECTS])
    tasks = [("choices", "q.jsonl"), ("last-word", "w.jsonl"), ("text", "w.jsonl")]
    suite = tmp_path / "provas" / "suite.toml"
    suite.write_text("".join(f'[[tasks]]\ntask = "{task}"\ndata = "{data}"\n' for task, data in tasks))
    results = alambique("eval", other, "--suite", suite, "--against", trained, "--save", "--json").json["results"]
    choices, words, text, mean = results
    assert mean["score"] == pytest.approx(((choices["accuracy"] - 1 / 3) / (2 / 3) + words["accuracy"]) / 2)
    assert mean["against"]["difference"] == pytest.approx(mean["score"] - mean["against"]["score"])
    assert (mean["n"], mean["against"]["verdict"], text["against"]["bpb"] < text["bpb"]) == (2, "worse", True)
    assert choices["against"]["difference"] == pytest.approx(choices["accuracy"] - choices["against"]["accuracy"])
    assert len(json.loads((other / "scores.json").read_text())["results"]) == 4
    alambique("release", other, "--version", "1.0.0", "--format", "transformers", "--out", tmp_path / "release")
    assert f"| choices | q.jsonl | 24 | {choices['accuracy']:.1%} |" in (tmp_path / "release/README.md").read_text()
    suite.write_text('[[tasks]]\ntask = "choices"\ndata = "q.jsonl"\nshot = 1\n')
    assert "Did you mean tasks.shots?" in refused("eval", other, "--suite", suite)


@given(st.integers(1, 5000), st.floats(0, 1))
def test_the_ends_of_wilsons_interval_are_where_the_score_test_turns(count, share):
    right = round(count * share)
    low, high = wilson_interval(right, count)
    assert 0 <= low <= right / count <= high <= 1 and low < high
    for end in {low, high} - {0, 1}:
        assert abs(right / count - end) / math.sqrt(end * (1 - end) / count) == pytest.approx(1.96, abs=1e-3)
