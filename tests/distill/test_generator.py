"""`distill` from end to end with a generator, and that student as a teacher and as a GGUF in real llama.cpp."""

import csv
import json
import shlex
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from alambique import api
from alambique.backends.llama_server import llama_server
from alambique.distill import contest, shipping
from alambique.errors import InputError
from alambique.students.generator_settings import settings_for
from alambique.students.protocol import Wishes
from alambique.task.example import read_examples
from tests.commands import alambique, refused, sets
from tests.corpora import write_rows
from tests.stand_in_teacher import answered, extracted, sentences, stand_in_teacher

TEXTS = sentences(520)
OWN, UNLABELLED, NEW = TEXTS[:100], TEXTS[100:500], TEXTS[500:]
TINY = (
    "--format",
    "gguf",
    "--size",
    1e5,
    *sets("train.batch=2", "train.precision=fp32", "data.swap=0", "optimizer.muon_lr=0.02"),
)


def rows_of(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def commands_in(printed):
    return [shlex.split(line)[2:] for line in printed.splitlines() if line.startswith("$ alambique")]


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    """A finished job whose teacher has gone. Its input is a spreadsheet in which only some rows have answers."""
    folder = tmp_path_factory.mktemp("distilled")
    with (folder / "frases.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [*((text, extracted(text)) for text in OWN), *((text, "") for text in UNLABELLED)]
        csv.writer(file, delimiter=";").writerows([("Frase", "Extração"), *rows])
    columns = "--column", "prompt=Frase", "--column", "completion=Extração"
    with stand_in_teacher() as teacher:
        command = "distill", "--data", folder / "frases.csv", *columns, "--teacher", teacher.url, *TINY
        command = *command, *sets("budget.steps=200"), "--out", folder / "Meu aluno"
        outcome = alambique(*command, "--json")
    return command, outcome, teacher


def test_the_student_is_scored_beside_its_teacher_on_labels_that_neither_saw(distilled):
    command, outcome, teacher = distilled
    result, out = outcome.json, command[-1]
    test, dev, train = ({row["prompt"] for row in rows_of(out / f"{name}.jsonl")} for name in ("test", "dev", "train"))
    shown = {message["content"] for message in teacher.requests[0]["messages"][:-1]}
    assert len(test) >= 46 and test <= set(OWN) - shown and len(dev) == 40 and not (test | dev) & train
    assert len(train) >= 400 and {row["answer_origin"] for row in rows_of(out / "train.jsonl")} == {"given", "teacher"}
    assert (result["kind"], result["scored_on"], result["teacher"]["score"]) == ("json", "labels", 1.0)
    assert result["student"]["score"] >= 0.95 and result["good_enough"] and result["student"]["parameters"] <= 1e5
    assert len(set(teacher.asked())) == len(teacher.requests)
    assert json.loads((out / "release" / "schema.json").read_bytes())["required"] == ["quem", "onde"]


def test_each_printed_command_does_its_stage_and_the_job_needs_its_teacher_no_more(distilled):
    command, outcome, _ = distilled
    label, train, release = commands_in(outcome.err)
    assert (label[0], release[0]) == ("label", "release")
    assert "already ended" in alambique(*train[:-1], command[-1] / "student").err
    evaluate = "eval", command[-1] / "student", "--answers", command[-1] / "test.jsonl"
    assert alambique(*evaluate, "--json").json["results"][0]["accuracy"] == outcome.json["student"]["score"]
    assert alambique(*command, "--json").json == outcome.json
    assert "neither model saw" in alambique(*command).out
    assert "another --minutes" in refused(*command, "--minutes", 3)
    assert "another --teacher" in refused(*command, "--teacher", command[-1] / "student")
    assert "another --api-model" in refused(*command, "--api-model", "larger")


def test_confidence_is_the_probability_that_transformers_gives_the_answer(distilled):
    run = distilled[0][-1] / "student"
    network, tokenizer = (
        AutoModelForCausalLM.from_pretrained(run / "model"),
        AutoTokenizer.from_pretrained(run / "model"),
    )
    texts = [*NEW[:3], "Quem?"]
    for text, answer in zip(texts, api.load(run).answer(texts, max_tokens=60), strict=True):
        ids = tokenizer(text, return_tensors="pt").input_ids
        written = network.generate(ids, max_new_tokens=60, output_logits=True, return_dict_in_generate=True)
        assert answer.text == tokenizer.decode(written.sequences[0, ids.shape[1] :], skip_special_tokens=True)
        ended = written.sequences[0, -1] == tokenizer.eos_token_id  # An answer that was cut off has no confidence.
        assert ended or text not in NEW
        probability = torch.cat(written.logits).softmax(1).amax(1).prod().item()
        assert answer.confidence == pytest.approx(probability if ended else 0, abs=0.01)  # Products may be in bf16.


def test_the_released_file_answers_in_llama_cpp_as_a_file_and_as_an_api(distilled, llama_cpp, tmp_path):
    out, gguf = distilled[0][-1], distilled[1].json["student"]["file"]
    rows = [row | {"id": n} for n, row in enumerate(answered(NEW))]
    rows[0]["completion"] = json.dumps(json.loads(rows[0]["completion"]) | {"quem": "ninguém"})
    options = "--answers", write_rows(tmp_path / "new.jsonl", rows), "--predictions", tmp_path / "got.csv", "--json"
    (result,) = alambique("eval", gguf, "--against", out / "student", *options).json["results"]
    assert result["fields"] == {"quem": 0.95, "onde": 1.0} and result["against"]["difference"] == 0
    with (tmp_path / "got.csv").open(encoding="utf-8", newline="") as file:
        got = list(csv.DictReader(file))
    assert [(row["id"], row["got"], row["correct"]) for row in got[:2]] == [
        ("0", extracted(NEW[0]), "false"),
        ("1", extracted(NEW[1]), "true"),
    ]
    assert "needs a model's weights" in refused("eval", gguf, "--text", tmp_path / "new.jsonl")
    with llama_server(out / "release" / gguf, 2, 256) as url:
        api.label(url, data=[{"prompt": text} for text in NEW], out=tmp_path / "by-url.jsonl")
    assert rows_of(tmp_path / "by-url.jsonl") == [row | {"answer_origin": "teacher"} for row in answered(NEW)]


def test_a_poor_student_is_called_so_and_an_interrupted_job_resumes(distilled, tmp_path, monkeypatch):
    # The teacher was trained on the labelled rows, so only agreement with it can be measured.
    teacher = distilled[0][-1] / "student"
    seen = rows_of(distilled[0][-1] / "train.jsonl")[:30]
    data = write_rows(tmp_path / "rows.jsonl", [*seen, *({"prompt": text} for text in sentences(600)[520:])])
    command = "distill", "--data", data, "--teacher", teacher, *TINY, *sets("budget.steps=3"), "--out", tmp_path / "job"

    def interrupted(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(shipping, "release", interrupted)
        assert alambique(*command, "--json", expect=75).json == {"status": "paused"}
    train = (tmp_path / "job" / "train.jsonl").read_bytes()
    (tmp_path / "job" / "train.jsonl").write_bytes(train[:500])
    printed = alambique(*command).out
    assert "agreement with the teacher" in printed and "not good enough" in printed and "training rows yet" in printed
    assert (tmp_path / "job" / "train.jsonl").read_bytes() == train
    assert [path.read_bytes() for path in (tmp_path / "job").glob("train-changed-*")] == [train[:500]]


def test_a_format_that_is_given_after_a_failed_start_chooses_the_student_again(tmp_path, monkeypatch):
    # Many labels occur once, so only their column says that they are labels.
    rows = [{"text": text, "label": f"tema {n if n % 2 else 0}"} for n, text in enumerate(OWN[:40])]
    command = "distill", "--data", write_rows(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "job"

    def offline(*_, **__):
        raise InputError("the encoder cannot be downloaded.")

    with monkeypatch.context() as patch:
        patch.setattr(contest, "train", offline)
        assert "downloaded" in refused(*command)
    result = alambique(*command, *TINY, *sets("budget.steps=2"), "--json").json
    assert (result["recipe"], result["student"]["metric"]) == ("task-student", "accuracy")


def test_a_base_is_cut_to_the_size(distilled, tmp_path):
    base = shutil.copytree(distilled[0][-1] / "student" / "model", tmp_path / "base")
    result = api.distill(data=answered(OWN), base=base, size=2e4, out=tmp_path / "job", overrides={"budget.steps": 2})
    assert result["student"]["parameters"] <= 2e4 < distilled[1].json["student"]["parameters"]


@pytest.mark.parametrize(("minutes", "swap"), [(0.25, None), (1, 0.8)])
def test_more_values_are_swapped_when_there_is_time_for_many_passes(tmp_path, minutes, swap):
    rows = read_examples(str(write_rows(tmp_path / "rows.jsonl", answered(TEXTS))))
    assert settings_for(rows, None, Wishes(minutes)).get("data.swap") == swap


def test_the_released_schema_lets_llama_cpp_write_an_optional_key_first(tmp_path):
    rows = [
        {"prompt": text, "completion": ({"cor": "azul"} if n % 2 else {}) | {"n": n}} for n, text in enumerate(OWN[:30])
    ]
    api.distill(data=rows, format="gguf", size=1e5, out=tmp_path / "job", overrides={"budget.steps": 2})
    schema = json.loads((tmp_path / "job" / "release" / "schema.json").read_bytes())
    assert list(schema["properties"]) == ["cor", "n"] and (schema["required"], schema["allOf"]) == (
        [],
        [{"required": ["n"]}],
    )


def test_one_huge_row_does_not_set_the_context_of_all(tmp_path):
    rows = read_examples(
        str(write_rows(tmp_path / "rows.jsonl", [*answered(TEXTS), {"prompt": "a " * 25_000, "completion": "{}"}]))
    )
    assert settings_for(rows, None, Wishes(10)).get("data.context", 256) == 256


def test_the_gguf_itself_is_scored_or_the_card_says_that_it_was_not(distilled, llama_cpp, tmp_path, monkeypatch):
    result, out = distilled[1].json, distilled[0][-1]
    card = (out / "release" / "README.md").read_text("utf-8")
    assert result["student"]["file_scored"] and "The file that was scored is meu-aluno-Q8" in card
    assert "Its teacher, grande | 100.0%" in card and "declares no licence" in card
    in_torch = api.load(out / "student").answer([row["input"] for row in rows_of(out / "predictions.jsonl")])
    assert [row["confidence"] for row in rows_of(out / "predictions.jsonl")] == pytest.approx(
        [each.confidence for each in in_torch], abs=0.05
    )
    alambique("release", out / "student", "--version", "1.0.0", "--quant", "f16", "--out", tmp_path / "other")
    assert "scores of another export" in (tmp_path / "other" / "README.md").read_text("utf-8")
    monkeypatch.setenv("PATH", "")
    alambique(
        "distill",
        "--data",
        write_rows(tmp_path / "rows.jsonl", answered(OWN)),
        *TINY,
        *sets("budget.steps=2"),
        "--out",
        tmp_path / "job",
    )
    assert "GGUF itself was not scored" in (tmp_path / "job" / "release" / "README.md").read_text("utf-8")


def test_long_rows_get_a_context_that_holds_them(tmp_path):
    rows = read_examples(str(write_rows(tmp_path / "rows.jsonl", [{"prompt": "1 " * 600, "completion": "{}"}])))
    assert settings_for(rows, None, Wishes(10))["data.context"] >= 1202


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--version", "um"), "semantic version"),
        (("--quant", "q3"), "unknown --quant"),
        (("--format", "onnx", "--quant", "q4_0"), "type of GGUF"),
        (("--accuracy", 95), "0.95"),
        (("--size", 10), "at least 100,000"),
        (("--set", "train.batch=0"), "train.batch"),
    ],
)
def test_bad_flags_are_refused_before_the_teacher_is_paid(tmp_path, flags, cause):
    data = write_rows(tmp_path / "rows.jsonl", UNLABELLED)
    with stand_in_teacher() as teacher:
        assert cause in refused("distill", "--data", data, "--teacher", teacher.url, "--out", tmp_path / "job", *flags)
    assert not teacher.requests and not (tmp_path / "job").exists()


def test_rows_that_cannot_teach_are_refused(tmp_path):
    def cause(rows, out=tmp_path / "job"):
        return refused("distill", "--data", write_rows(tmp_path / "rows.jsonl", rows), "--out", out)

    assert "Give --teacher" in cause(UNLABELLED)
    assert "at least 20 different rows" in cause(answered(OWN[:5] * 10))
    assert "own options" in cause([{"text": text, "options": ["a", "b"], "label": "a"} for text in OWN])
    assert "Nothing is overwritten" in cause(answered(OWN), tmp_path)
