"""--labels, --schema, --tools and --system-file give a task's shape without examples."""

import json
from itertools import pairwise

import pytest
from pydantic import BaseModel

from alambique import api
from alambique.task.example import read_examples
from alambique.teacher.declared import read_labels
from tests.commands import alambique, refused
from tests.corpora import write_rows
from tests.stand_in_teacher import failure, reply
from tests.teacher.outputs import TEXTS, expected, rows_of

LABELS = {"Elogio": "gostou, e diz", "Reclamação": ""}
WEATHER = {"type": "function", "function": {"name": "tempo", "parameters": {"type": "object", "properties": {}}}}


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("l.txt", "Elogio: gostou, e diz\r\n\r\nReclamação\r\n", "utf-8-sig"),
        ("labels", "- Elogio - gostou, e diz\n- Reclamação", "utf-16"),
        ("l.csv", "Rótulo;Descrição\nElogio;gostou, e diz\nReclamação;\n", "cp1252"),
        ("l.json", json.dumps(LABELS), "utf-8"),
        ("l.json", '{"labels": [{"name": "Elogio", "description": "gostou, e diz"}, "Reclamação"]}', "utf-8"),
        ("l.jsonl", '{"label": "Elogio", "description": "gostou, e diz"}\n{"label": "Reclamação"}\n', "utf-8"),
    ],
)
def test_a_file_of_labels_is_read_as_people_save_it(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_labels(tmp_path / name) == LABELS


def test_labels_that_share_a_group_keep_their_colons(tmp_path):
    (tmp_path / "l.txt").write_text("Conta: senha\nConta: saldo\n", "utf-8")
    assert list(read_labels(tmp_path / "l.txt")) == ["Conta: senha", "Conta: saldo"]


def test_labels_and_their_meanings_reach_the_teacher(teacher, tmp_path):
    teacher.behave = lambda text, *_: reply('{"label": "elogio"}')
    (tmp_path / "prompt.txt").write_text("Classifique.\n", "utf-8")
    data = [{"text": "Adorei", "label": None}, {"text": "Quebrou", "label": "reclamacao"}]
    api.label(teacher.url, data=data, labels=LABELS, system_file=tmp_path / "prompt.txt", out=tmp_path / "o.jsonl")
    found = [(row["label"], row["answer_origin"]) for row in rows_of(tmp_path / "o.jsonl")]
    assert found == [("Elogio", "teacher"), ("Reclamação", "given")]
    system, form = teacher.requests[0]["messages"][0]["content"], teacher.requests[0]["response_format"]["json_schema"]
    assert system.startswith("Classifique.\n") and "Elogio: gostou, e diz" in system
    assert form["strict"] and form["schema"]["properties"]["label"]["enum"] == list(LABELS)


def test_a_label_that_the_examples_lack_is_kept_if_the_prompt_names_it(teacher, tmp_path):
    teacher.behave = lambda text, *_: reply({"Onde fica?": "DÚVIDA", "Hm": "talvez"}.get(text, "Elogio"))
    examples = [{"text": "Adorei", "label": "Elogio"}, {"text": "Quebrou", "label": "Reclamação"}]
    data, system = [{"text": "Onde fica?"}, {"text": "Hm"}], "Use Elogio, Reclamação ou Dúvida."
    api.label(teacher.url, data=data, examples=examples, system=system, out=tmp_path / "o.jsonl")
    assert [row["label"] for row in rows_of(tmp_path / "o.jsonl")] == ["Dúvida"]
    assert "enum" not in json.dumps(teacher.requests[0]["response_format"])


def test_a_pydantic_model_is_a_schema(teacher, command):
    class Sighting(BaseModel):
        quem: str
        onde: str
        quando: int = 0

    right = teacher.behave
    teacher.behave = lambda text, *_: reply('{"quem": "Ana"}') if text == TEXTS[0] else right(text)
    result = api.label(teacher.url, data=command[3], schema=Sighting, out=command[-1])
    assert rows_of(command[-1]) == expected(TEXTS[1:]) and result["set_aside"] == {"in another shape": 1}


@pytest.mark.parametrize("server", ["takes tools", "refuses tools", "ignores tools"])
@pytest.mark.parametrize("in_rows", [False, True])
def test_tool_calls_are_the_answers(teacher, tmp_path, server, in_rows):
    call = {"name": "tempo", "arguments": {"cidade": "Belém"}}

    def behave(text, _, request):
        calls, system = [call] * text.count("Belém"), request["messages"][0]["content"]
        assert system.startswith("Seja breve.") and "response_format" not in request
        if "tools" not in request:
            return reply(json.dumps(calls if '"tempo"' in system else []), body={"timings": {}})
        if server != "takes tools":
            return (
                failure(400, "m does not support tools") if "refuses" in server else reply("Oi", body={"timings": {}})
            )
        sent = [{"id": "c1", "function": each | {"arguments": json.dumps(each["arguments"])}} for each in calls]
        return reply(None, "tool_calls", tool_calls=sent) if calls else reply("Bom dia!")

    teacher.behave, teacher.pages["/props"] = behave, {"chat_template_caps": {"supports_tools": False}}
    system, more = {"role": "system", "content": "Seja breve."}, {"tools": [WEATHER]} if in_rows else {}
    data = [{"messages": [system, {"role": "user", "content": t}], **more} for t in ("Belém?", "Belém e Belém?", "Oi")]
    api.label(teacher.url, data=data, tools=None if in_rows else [WEATHER], out=tmp_path / "o.jsonl")
    assert [json.loads(row["completion"]) for row in rows_of(tmp_path / "o.jsonl")] == [call, [call, call], []]


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("--labels", "só um", "from 2"),
        ("--labels", "a\nb\na", "'a' twice"),
        ("--schema", '{"type": "object",}', "not valid JSON"),
        ("--schema", '{"quem": "Ana"}', "JSON Schema of an object"),
        ("--schema", '{"type": "object", "properties": {"a": {"type": "text"}}}', "not a valid JSON Schema"),
        ("--schema", '{"type": "object", "properties": {"a": {"$ref": "other.json"}}}', "$ref"),
        ("--schema", '{"$ref": "#"}', "$ref"),
        ("--schema", "[" * 40 + "]" * 40, "levels deep"),
        ("--tools", "[]", "name"),
        ("--tools", '[{"name": "f"}, {"name": "f"}]', "tool 2"),
        ("--system-file", "", "empty"),
    ],
)
def test_a_bad_file_is_refused_before_any_request(teacher, command, tmp_path, flag, text, cause):
    (tmp_path / "given").write_text(text, "utf-8")
    assert cause in refused(*command, flag, tmp_path / "given") and not teacher.requests


def test_flags_that_disagree_are_refused(teacher, command, tmp_path):
    examples = write_rows(tmp_path / "e.jsonl", [{"text": "Oi", "label": "c"}])
    assert "'c' is not among --labels" in refused(*command, "--labels", "a,b", "--examples", examples)
    assert "no such file" in refused(*command, "--labels", "labels.txt")
    assert "Leave one out" in refused(*command, "--labels", "a,b", "--tools", examples)
    teacher.behave = lambda *_: reply("a")
    alambique(*command, "--labels", "a,b")
    assert "another --labels" in refused(*command, "--labels", "a,b,c")


@pytest.mark.parametrize(("column", "answer"), [("label", "sim"), ("completion", '{"a": 1}'), ("completion", "Oi.")])
def test_none_is_an_answer_where_the_examples_have_it(teacher, tmp_path, column, answer):
    # Asked about nothing, the teacher replies as the example about nothing does.
    teacher.behave = lambda text, _, request: reply(
        next(b["content"] for a, b in pairwise(request["messages"]) if a["content"].split()[0] == text.split()[0])
    )
    rows = [("nada", ""), ("algo", answer)] * 2
    examples = [{"text": f"{word} {n}", column: said, "answer_origin": "given"} for n, (word, said) in enumerate(rows)]
    api.label(teacher.url, data=[{"text": "nada"}, {"text": "algo"}], examples=examples, out=tmp_path / "o.jsonl")
    assert [row.answer for row in read_examples(str(tmp_path / "o.jsonl"))] == ["", answer]
