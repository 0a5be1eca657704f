import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alambique.config.exams import ExamSpec
from alambique.evals import overlap
from alambique.evals.tasks.answers import answers_exam
from tests.commands import alambique, summary_of
from tests.corpora import documents, write_rows

FOREIGN = [f"Nothing like this sentence number {n} stands anywhere in the training text at all." for n in range(3)]
texts = st.lists(st.sampled_from(["Pão", "pão,", "— mel", "“mel”"]), min_size=1, max_size=14).map(" ".join)


@given(st.lists(texts, min_size=1, max_size=4), texts)
def test_hashed_overlap_is_that_of_sets_of_words(items, training):
    def runs(text):
        words = re.findall(r"\w+", text.lower())
        return [tuple(words[n : n + 8]) for n in range(len(words) - 7)] or [tuple(words)]

    expected = [sum(run in runs(training) for run in runs(item)) / len(runs(item)) for item in items]
    assert overlap.overlaps(items, [training]).tolist() == pytest.approx(expected)


def test_results_show_what_a_run_and_its_base_were_trained_on(tiny_recipe, tmp_path):
    first, second = documents(40, seed=7), documents(40, seed=8)
    valid = write_rows(tmp_path / "v.jsonl", [first[0].upper(), *FOREIGN])
    data = write_rows(tmp_path / "a.jsonl", first)
    printed = alambique("train", tiny_recipe, "--data", data, "--valid", valid, "--out", tmp_path / "a").out
    assert "Validation set valid: 1 of 4 leaked" in printed
    assert summary_of(tmp_path / "a")["leaks"]["valid"]["items"] == 1
    more = "--data", write_rows(tmp_path / "b.jsonl", second), "--valid", valid, "--base", tmp_path / "a"
    alambique("train", tiny_recipe, *more, "--out", tmp_path / "b")
    test = write_rows(tmp_path / "t.jsonl", [first[1], second[1], *FOREIGN])

    def leak(model):
        return alambique("eval", model, "--text", test, "--json").json["results"][0]["leak"]

    assert (leak(tmp_path / "a")["items"], leak(tmp_path / "b")["items"]) == (1, 2)
    write_rows(data, first[:9])
    assert (leak(tmp_path / "b")["items"], leak(tmp_path / "b")["complete"]) == (1, False)
    assert leak(tmp_path / "a") is None
    shutil.copytree(tmp_path / "b" / "model", tmp_path / "moved")
    assert "Leaks were not checked" in alambique("eval", tmp_path / "moved", "--text", test).out


def test_a_question_leaks_however_its_answer_was_worded(tmp_path):
    file = write_rows(tmp_path / "q.jsonl", [{"question": FOREIGN[0], "answer": f"{' '.join(documents(2))} #### 7"}])
    assert overlap.overlaps(answers_exam(ExamSpec(task="answers", data=str(file))).texts, [f"{FOREIGN[0]} 7"]) == [1]


def test_of_one_file_the_documents_that_were_trained_on_leak_and_those_held_out_do_not(tiny_recipe, tmp_path):
    texts = [" ".join(f"palavra{row}x{column}" for column in range(12)) for row in range(40)]
    data = write_rows(tmp_path / "a.jsonl", texts)
    alambique("train", tiny_recipe, "--data", data, "--steps", 1, "--out", tmp_path / "run")
    held_out = summary_of(tmp_path / "run")["leaks"]["corpus"]
    whole = alambique("eval", tmp_path / "run", "--text", data, "--json").json["results"][0]["leak"]
    assert held_out["items"] == 0 < held_out["n"] < len(texts)
    assert whole["items"] == len(texts) - held_out["n"]
