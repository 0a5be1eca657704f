"""Field students from `train` to a release that runs without Alambique."""

import json
import re
import subprocess
import sys

import pytest

from alambique import api
from tests.commands import alambique, log_of, refused, sets, summary_of
from tests.corpora import write_rows
from tests.encoders import TOPICS, requests, write_encoder, write_labelled
from tests.orders import orders, trips

SMALL = *sets("fields.width=32", "fields.batch_words=300"), "--steps", 120
WITHOUT_ALAMBIQUE = """
import json, sys
sys.modules.update(dict.fromkeys(["alambique", "torch", "transformers", "sklearn", "scipy", "onnx"]))
sys.path.insert(0, sys.argv[1])
import predict
print(json.dumps([each.value for each in predict.load(sys.argv[1]).predict(sys.argv[2:])]))
"""


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"), "bert")


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    alambique(
        "train",
        "field-words",
        "--data",
        write_rows(folder / "orders.jsonl", orders(500)),
        *SMALL,
        "--out",
        folder / "run",
    )
    return folder / "run"


def right_share(model, rows):
    found = api.load(model).predict([row["prompt"] for row in rows])
    return sum(each.value == json.loads(row["completion"]) for each, row in zip(found, rows, strict=True)) / len(rows)


def test_records_and_portuguese_dates_are_read_with_values_that_were_never_seen(reader):
    assert right_share(reader, orders(100, unseen=True)) >= 0.9
    (found,) = api.load(reader).predict([text := "Quero sete relógios para 27 de maio."])
    assert [text[span.start : span.end] for span in found.spans] == ["sete", "relógios", "27 de maio"]
    assert [span.field for span in found.spans] == ["itens.quantidade", "itens.produto", "entrega.data"]


def test_unspaced_text_is_read_by_the_linear_student(tmp_path):
    alambique(
        "train", "field-linear", "--data", write_rows(tmp_path / "trips.jsonl", trips(400)), "--out", tmp_path / "run"
    )
    assert right_share(tmp_path / "run", trips(60, unseen=True)) >= 0.9


def test_a_linear_student_is_the_same_whatever_was_fitted_before(tmp_path):
    for name, count in (("first", 100), ("between", 60), ("again", 100)):
        api.train("field-linear", data=orders(count), out=tmp_path / name)
    first, again = ((tmp_path / name / "model" / "model.onnx").read_bytes() for name in ("first", "again"))
    assert first == again


def test_a_student_of_sentences_reads_a_whole_document_and_refuses_one_past_its_limit(reader):
    rows = orders(60)
    (found,) = api.load(reader).predict(["\n".join(row["prompt"] for row in rows)])
    wanted = [item for row in rows for item in json.loads(row["completion"])["itens"]]
    assert sum(item in found.value["itens"] for item in wanted) >= 0.95 * len(wanted) >= 0.9 * len(found.value["itens"])
    with pytest.raises(Exception, match="200,000 at most"):
        api.load(reader).predict(["a " * 100_001])


@pytest.mark.parametrize("text", ["", " \n", "\x00", "😀" * 300, "[SEP] [CLS]", "x" * 5000])
def test_any_text_gets_an_answer_that_fits_the_schema(reader, text):
    (found,) = api.load(reader).predict([text])
    assert list(found.value) == ["itens", "entrega"] and 0 <= found.confidence <= 1


def test_the_release_runs_without_alambique_and_lists_its_parsers(reader, tmp_path):
    alambique("release", reader, "--version", "1.0.0", "--out", tmp_path / "out")
    texts = [row["prompt"] for row in orders(5, unseen=True)]
    printed = subprocess.run(
        [sys.executable, "-c", WITHOUT_ALAMBIQUE, tmp_path / "out", *texts], capture_output=True, check=True
    )
    assert json.loads(printed.stdout) == [each.value for each in api.load(reader).predict(texts)]
    assert "pip install numpy onnxruntime tokenizers text2num dateparser" in (tmp_path / "out" / "README.md").read_text(
        "utf-8"
    )
    (code,) = re.findall(r"```python\n(.*?)```", (tmp_path / "out" / "README.md").read_text("utf-8"), re.DOTALL)
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "out", check=True, capture_output=True)
    assert b"cadernos" not in b"".join(file.read_bytes() for file in (tmp_path / "out").glob("*.*"))
    assert "--format gguf" in refused(
        "release", reader, "--version", "1.0.0", "--quant", "q4_0", "--out", tmp_path / "q4"
    )


def test_eval_and_answer_work_and_training_goes_on_with_new_rows(reader, tmp_path):
    test = write_rows(tmp_path / "test.jsonl", rows := orders(30, unseen=True))
    (result,) = alambique("eval", reader, "--answers", test, "--json").json["results"]
    assert result["accuracy"] == right_share(reader, rows) <= result["f1"]
    assert json.loads(api.load(reader).answer([rows[0]["prompt"]])[0].text).keys() == {"itens", "entrega"}
    alambique(
        "train",
        reader,
        "--data",
        write_rows(tmp_path / "trips.jsonl", trips(200)),
        "--steps",
        5,
        "--out",
        tmp_path / "next",
    )
    assert right_share(tmp_path / "next", trips(20)) > 0.8
    assert "field student" in refused("generate", reader, "Olá")


def test_a_paused_run_ends_as_an_unbroken_one_and_ships_the_network_that_it_trained(encoder, tmp_path):
    data = write_rows(tmp_path / "orders.jsonl", orders(150))
    command = "train", "field-student", "--base", encoder, "--data", data, *SMALL[:-1], 40
    command = *command, *sets("fields.linear_seconds=0", "fields.swapped_rows=50"), "--out"
    alambique(*command, tmp_path / "whole")
    alambique(*command, tmp_path / "paused", "--pause-after", 1e-4, expect=75)
    alambique(*command, tmp_path / "paused")
    whole, paused = ((tmp_path / name / "model" / "model.onnx").read_bytes() for name in ("whole", "paused"))
    assert whole == paused and log_of(tmp_path / "whole")[-1]["loss"] < log_of(tmp_path / "whole")[0]["loss"] / 1.5


def test_the_graph_scores_its_dev_rows_as_the_network_did_in_torch(encoder, tmp_path):
    data, valid = (
        write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in (("a", orders(150)), ("b", orders(200, True)))
    )
    options = "--data", data, "--valid", valid, *SMALL[:-1], 60, *sets("fields.linear_seconds=0")
    alambique("train", "field-student", "--base", encoder, *options, "--out", tmp_path / "run")
    (result,) = alambique("eval", tmp_path / "run", "--answers", valid, "--json").json["results"]
    assert 0.2 < result["f1"] < 1 and result["f1"] == pytest.approx(summary_of(tmp_path / "run")["dev_score"], abs=0.01)


def test_a_student_of_labels_stands_in_for_a_decision_model(tmp_path):
    data, run = write_labelled(tmp_path / "rows.csv", requests(200)), tmp_path / "run"
    alambique("train", "field-linear", "--data", data, "--out", run)
    found = alambique("decide", run, "--state", "please rain now", "--json").json
    assert found["choice"] == "GetWeather" and found["probabilities"].keys() == TOPICS.keys()
    assert found["confidence"] == pytest.approx(api.load(run).predict(["please rain now"])[0].confidence, abs=1e-6)
    (narrowed,) = api.load(run).decide(["please rain now"], options=["pay_bill", "play_music"])
    assert sum(narrowed.probabilities.values()) == pytest.approx(1) and narrowed.confidence < 0.5
    assert "none is an option" in refused("decide", run, "--state", "rain", "--option", "yes", "--option", "no")
    scored = alambique("eval", run, "--decisions", write_labelled(tmp_path / "new.csv", requests(40, 1)), "--json")
    assert scored.json["results"][0]["accuracy"] == 1
