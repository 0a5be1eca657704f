"""`label`, against a stand-in that fails in each way that an API does. test_real_servers.py uses real ones."""

import json
import threading
import time

import pytest

from alambique import api
from alambique.backends import requests
from alambique.data.rows.documents import to_document
from tests.commands import alambique, refused, start
from tests.corpora import write_rows
from tests.stand_in_teacher import answered, extracted, failure, reply, sentences
from tests.teacher.outputs import TEXTS, expected, rows_of


def test_answers_come_in_the_input_order_and_are_learned_as_they_stand(teacher, command, monkeypatch):
    monkeypatch.setenv("ALAMBIQUE_API_KEY", "abre-te")
    overtaken, waits = threading.Event(), []

    def out_of_order(text, *_):
        if text == TEXTS[-1]:
            overtaken.set()
        if text == TEXTS[-2]:
            waits.append(overtaken.wait(60))
            time.sleep(0.1)
        return reply(extracted(text))

    teacher.behave = out_of_order
    result = alambique(*command, "--json").json
    assert rows_of(command[-1]) == expected() and teacher.keys == {"Bearer abre-te"} and waits == [True]
    assert (result["written"], result["prompt_tokens"], result["completion_tokens"]) == (40, 400, 120)
    assert to_document(rows_of(command[-1])[0], None).parts == [TEXTS[0], extracted(TEXTS[0])]
    assert alambique(*command, "--json").json["asked"] == 0 and len(teacher.requests) == 40


@pytest.mark.parametrize("status", [429, 500, 502, 503])
def test_an_outage_is_waited_out(teacher, command, status):
    teacher.behave = lambda text, attempt, _: failure(status) if attempt <= 2 else reply(extracted(text))
    alambique(*command)
    assert rows_of(command[-1]) == expected()


def test_refused_empty_and_cut_off_answers_are_set_aside_and_counted(teacher, command):
    bad = {
        TEXTS[10]: reply(None, refusal="I cannot help with that."),
        TEXTS[11]: reply("", "content_filter"),
        TEXTS[12]: failure(400, "the prompt is too long"),
        TEXTS[13]: reply("  \n"),
        TEXTS[14]: reply('{"quem": "Jo', "length"),
    }
    teacher.behave = lambda text, *_: bad.get(text) or reply(extracted(text))
    result = alambique(*command, "--json").json
    assert result["set_aside"] == {"refused": 3, "empty": 1, "cut off": 1}
    assert rows_of(command[-1]) == expected([text for text in TEXTS if text not in bad])
    assert [row["text"] for row in rows_of(command[-1].with_name("out.jsonl.set-aside"))] == list(bad)


def test_after_a_kill_only_the_requests_in_flight_are_paid_twice(teacher, command):
    all_held, released, held = threading.Event(), threading.Event(), []

    def hold_after_twenty(text, *_):
        if TEXTS.index(text) >= 20 and not released.is_set():
            held.append(text)
            if len(held) >= requests.CONCURRENCY:
                all_held.set()
            released.wait(120)
        return reply(extracted(text))

    teacher.behave = hold_after_twenty
    process = start(*command)
    assert all_held.wait(120)
    process.kill()
    process.communicate()
    released.set()
    alambique(*command)
    assert rows_of(command[-1]) == expected()
    assert sorted(teacher.asked()) == sorted([*TEXTS, *held]) and len(held) == requests.CONCURRENCY


def test_a_damaged_line_of_the_journal_is_asked_again(teacher, command):
    alambique(*command)
    journal = command[-1].with_name(".out.jsonl.journal")
    journal.write_bytes(journal.read_bytes().replace(b"quem", b"quen", 1))
    assert alambique(*command, "--json").json["asked"] == 1 and rows_of(command[-1]) == expected()


def test_a_limit_can_be_raised_without_paying_again(teacher, command):
    alambique(*command, "--limit", 5)
    assert rows_of(command[-1]) == expected(TEXTS[:5])
    alambique(*command)
    assert sorted(teacher.asked()) == sorted(TEXTS)


def test_examples_set_the_shape_and_score_the_teacher_on_those_it_was_not_shown(teacher, command, tmp_path):
    examples = [text for text in sentences(80) if text not in TEXTS][:20]

    def sloppy(text, *_):
        if text == TEXTS[0]:
            return reply('{"nome": "João"}')
        answer = json.loads(extracted(text)) | ({"quem": "ninguém"} if "João" in text and text in examples else {})
        return reply(f"Claro!\n```json\n{json.dumps(dict(reversed(answer.items())), indent=2)}\n```")

    teacher.behave = sloppy
    result = alambique(*command, "--examples", write_rows(tmp_path / "e.jsonl", answered(examples)), "--json").json
    request, checked = teacher.requests[0], teacher.asked()[:12]
    shown = [message["content"] for message in request["messages"][1:-1:2]]
    assert sorted([*shown, *checked]) == sorted(examples)
    assert result["examples"]["score"] == pytest.approx(sum("João" not in text for text in checked) / 12)
    assert request["response_format"] == {"type": "json_object"}
    assert rows_of(command[-1]) == expected(TEXTS[1:]) and result["set_aside"] == {"in another shape": 1}


def test_labels_keep_one_spelling_where_the_server_takes_no_schema(teacher, tmp_path):
    def without_schemas(text, _, request):
        if "response_format" in request:
            return failure(400, "unknown field response_format")
        return reply("ELOGIO." if "João" in text else "talvez" if text == TEXTS[1] else "reclamacao")

    teacher.behave = without_schemas
    examples = [{"text": "Adorei", "label": "Elogio"}, {"text": "Quebrou", "label": "Reclamação"}]
    api.label(teacher.url, data=[{"text": text} for text in TEXTS], examples=examples, out=tmp_path / "out.jsonl")
    wanted = [(t, "Elogio" if "João" in t else "Reclamação") for t in TEXTS if t != TEXTS[1] or "João" in t]
    assert [(row["text"], row["label"]) for row in rows_of(tmp_path / "out.jsonl")] == wanted


def test_a_wrong_setting_stops_early_and_marks_no_row(teacher, command):
    right, teacher.behave = teacher.behave, lambda *_: failure(401)
    assert "ALAMBIQUE_API_KEY" in alambique(*command, expect=1).err
    teacher.behave = lambda *_: failure(400, "no such deployment")
    assert "no such deployment" in alambique(*command, expect=1).err and not command[-1].exists()
    teacher.behave = right
    alambique(*command)
    assert rows_of(command[-1]) == expected()


def test_nothing_is_overwritten_or_mixed(command, tmp_path):
    alambique(*command)
    assert "another --system" in refused(*command, "--system", "Seja breve.")
    assert "every row has an answer" in refused(*command[:3], command[-1], "--out", tmp_path / "again.jsonl")
    command[-1].write_text("corrected by hand\n", "utf-8")
    assert "not overwritten" in refused(*command) and command[-1].read_text("utf-8") == "corrected by hand\n"
    assert ".jsonl" in refused(*command[:-1], tmp_path / "out.csv")
