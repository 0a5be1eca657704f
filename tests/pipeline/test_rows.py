"""How `train` treats long answers and blank ones, and a run that an earlier release began."""

import json
import re
import tomllib
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alambique.config.schema import Recipe
from alambique.data.files.finding import find_files
from alambique.data.rows import corpus as corpus_module
from alambique.data.rows.corpus import corpora
from alambique.data.rows.documents import Document
from alambique.data.rows.split import Split
from alambique.data.rows.upgrading import finder_for, upgraded_split
from alambique.data.tokens.chat import AnswerEncoder, whole_answers
from alambique.digests import write_record
from alambique.runs.folder import RunFolder
from tests.commands import alambique, sets, summary_of
from tests.corpora import TINY_RECIPE, documents, write_rows
from tests.data.conftest import HEADED, marked, with_template


def sources(path, find=find_files, **data):
    recipe = tomllib.loads(TINY_RECIPE) | {"data": {"sources": [{"path": str(path)}]} | data}
    return corpora(Recipe.model_validate(recipe), find)[0]


@given(st.lists(st.text("ab", min_size=1, max_size=30), min_size=1, max_size=3), st.integers(2, 150))
def test_every_answer_that_is_learned_is_whole(answers, context):
    turns = tuple(turn for answer in answers for turn in (("user", "q"), ("assistant", answer)))
    ids, learn = whole_answers(ENCODER.encode(Document("", turns, "chat")), context)
    learned = ENCODER.vocabulary.backend.decode([token for token, on in zip(ids, learn, strict=True) if on], False)
    fitting = [n for n in range(len(answers) + 1) if length(turns[: 2 * n]) <= context + 1]
    assert learned == "".join(f"{answer}<|eot|>" for answer in answers[: max(fitting)])


ENCODER = AnswerEncoder(with_template(HEADED))


def length(turns):
    return len(ENCODER.encode(Document("", turns, "chat"))[0])


LONG = [{"prompt": f"say {n}", "completion": text[:300]} for n, text in enumerate(documents(40))]


def test_the_context_is_fitted_to_the_rows_and_the_run_resumes(tmp_path):
    (tmp_path / "r.toml").write_text(re.sub(r"context = \d+\n", "", TINY_RECIPE))
    rows = [{"prompt": f"say {n}", "completion": " ".join(documents(12, n))[:2500]} for n in range(12)]
    command = "train", tmp_path / "r.toml", "--data", write_rows(tmp_path / "a.jsonl", rows), "--steps", 1
    said = alambique(*command, "--out", tmp_path / "run").err
    assert "Raising data.context from 512" in said and "longer than" not in said
    assert "already ended" in alambique(*command, "--out", tmp_path / "run").err


def test_under_a_context_that_the_user_set_long_rows_are_counted_in_every_shard(tmp_path, tiny_recipe, monkeypatch):
    monkeypatch.setattr(corpus_module, "BLOCK_CHARS", 3000)
    short = [{"prompt": f"{n}", "completion": "ok"} for n in range(40)]
    data, valid = write_rows(tmp_path / "a.jsonl", [*short, *LONG]), write_rows(tmp_path / "v.jsonl", short[:1])
    given_flags = "--data", data, "--valid", valid, *sets("data.context=8", "train.batch=16"), "--steps", 4
    said = alambique("train", tiny_recipe, *given_flags, "--out", tmp_path / "run").err
    facts = summary_of(tmp_path / "run")["sources"]["corpus"]
    assert facts["first_shard"].get("too long", 0) < facts["all_shards"]["too long"] == len(LONG)
    assert "all shards that were read: longer than data.context: 40 rows left out" in said


@pytest.mark.parametrize(("blank", "learned"), [("auto", True), ("none", True), ("unanswered", False)])
@pytest.mark.parametrize(("template", "end"), [(None, "<|endoftext|>"), (HEADED, "<|eot|>")], ids=["plain", "chat"])
def test_a_blank_that_means_none_is_learned_as_the_end_alone(tmp_path, blank, learned, template, end):
    rows = [{"question": f"q{n}", "answer": answer} for n, answer in enumerate(["", "", "a"])]
    (corpus,) = sources(write_rows(tmp_path / "a.jsonl", rows), blank=blank)
    seen = [marked(AnswerEncoder(with_template(template)), each) for each in corpus.sample(Counter())]
    assert [text.partition("«")[2] for text in seen] == [f"{end}»"] * 2 * learned + [f"a{end}»"]


def test_an_earlier_run_keeps_its_files_and_never_trains_on_its_validation_rows(tmp_path):
    rows = [{"system": "Be brief.", "instruction": f"q{n}", "output": "yes"} for n in range(3)]
    write_rows(tmp_path / "data" / "a.jsonl", rows[:2])
    write_rows(tmp_path / "data" / "test.jsonl", rows[2:])
    run = RunFolder(tmp_path / "run")
    run.inputs.mkdir(parents=True)
    (run.path / "summary.json").write_text(json.dumps({"format": 1, "status": "paused"}))
    write_record(run.inputs / "files.json", {"format": 1, "files": {"source": [["a.jsonl", ""], ["test.jsonl", ""]]}})
    held = Document("", (("user", "q1"), ("assistant", "yes")), "instruction")  # That release read no system column.
    found = sources(tmp_path / "data", finder_for(run))
    split = upgraded_split(run, Split({"corpus": [held]}, {held.digest(): None}), found)
    assert sorted(each.parts[1] for block in found[0].blocks(split.held_out) for each in block.documents) == [
        "q0",
        "q2",
    ]
