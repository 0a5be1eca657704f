"""Logs of calls as data: their envelopes, what their rows share, and the requests that are of the same task."""

import csv
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alambique.errors import InputError
from alambique.task.calls import Asked
from alambique.task.example import read_examples, read_rows_by_flag
from alambique.task.frame import Frame, OtherTask, learn_frame
from tests.corpora import write_rows
from tests.logs import SYSTEM, TOOLS, chat, completion, pair, request, tickets, tool_call

NAMES = [f"{first} {last}" for first in ("Ana", "Bo", "Cy", "Di") for last in ("de Souza", "Li", "O'Neil")]


@pytest.fixture
def learn(tmp_path):
    def run(rows, **options):
        frame, examples = learn_frame(read_examples(str(write_rows(tmp_path / "log.jsonl", rows))), **options)
        frame.save(tmp_path)
        assert Frame.load(tmp_path) == frame
        return frame, [(example.prompt.text, example.answer) for example in examples]

    return run


def read(frame, *arguments, **options):
    body = request(*arguments, **options)
    return frame.read_request(Asked.of(body["messages"], body.get("tools")), body.get("tools"))


ASKED = request("lights on", tools=TOOLS)
CALLED = {"role": "assistant", "content": "On it.", "tool_calls": [tool_call("lights", on=True)]}
ENVELOPES = {
    "pair": [pair(ASKED, CALLED)],
    "batch": [
        {"custom_id": "a", "response": {"status_code": 200, "body": completion(CALLED)}, "error": None},
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": ASKED},
    ],
    "LiteLLM's payload": [
        {"call_type": "acompletion", "status": "success", "messages": ASKED["messages"], "response": completion(CALLED)}
        | {"model_parameters": {"tools": TOOLS}},
        {"call_type": "aembedding", "status": "success", "messages": "a text", "response": {"data": []}},
    ],
    "LiteLLM's spend log": [{"messages": {}, "proxy_server_request": ASKED, "response": completion(CALLED)}],
    "Langfuse": [
        {"trace_id": "t", "type": "SPAN", "input": "lights on", "output": "done"},
        {"trace_id": "t", "type": "GENERATION", "input": json.dumps(ASKED), "output": json.dumps(CALLED)},
        {"trace_id": "u", "type": "GENERATION", "level": "ERROR", "input": json.dumps(ASKED), "output": "timeout"},
    ],
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("rows", ENVELOPES.values(), ids=ENVELOPES)
def test_every_envelope_gives_the_text_and_the_call_alone(tmp_path, rows, suffix):
    path = write_rows(tmp_path / f"log.{suffix}", rows)
    if suffix == "csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list({key: None for row in rows for key in row}))
            writer.writeheader()
            writer.writerows(
                {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in r.items()} for r in rows
            )
    frame, (example,) = learn_frame(read_examples(str(path)))
    assert (example.prompt.text, example.origin) == ("lights on", "teacher")
    assert json.loads(example.answer) == {"name": "lights", "arguments": {"on": True}}
    assert read(frame, "hi", tools=TOOLS[::-1]) == "hi" and "Sort" not in repr(example)


def test_batch_files_are_joined_by_id_across_paths(tmp_path):
    rows = tickets(4)
    asked = [{"custom_id": f"t{n}", "body": request(text)} for n, (text, _) in enumerate(rows)]
    results = [{"custom_id": f"t{n}", "response": {"status_code": 200, "body": completion(rows[n][1])}} for n in (1, 0)]
    results.append({"custom_id": "t2", "response": None, "error": {"code": "batch_expired", "message": "late"}})
    paths = [str(write_rows(tmp_path / name, each)) for name, each in (("out.jsonl", results), ("in.jsonl", asked))]
    _, examples = learn_frame(read_rows_by_flag({"--data": paths}, None)["--data"])
    assert [(each.prompt.text, each.answer) for each in examples] == [*rows[:2], (rows[3][0], None)]
    with pytest.raises(InputError, match="Give the requests' file too"):
        read_examples(paths[0])


def test_failed_calls_repeats_and_a_students_own_answers_are_left_out(learn, caplog):
    image = request([{"type": "image_url", "image_url": {"url": "data:,"}}])
    rows = [
        pair(request("a"), "billing"),
        {"request": request("b"), "response": {"error": {"message": "rate limit"}}},
        {"request": request("c"), "response": None},
        {"request": request("d"), "response": completion("bil", "length")},
        pair(request("e"), {"role": "assistant", "content": None, "refusal": "No."}),
        {"request": request("f"), "response": completion("billing") | {"alambique": {"answered_by": "student"}}},
        {"request": request("g"), "response": completion("billing") | {"id": "chatcmpl-alambique1"}},
        pair(image, "billing"),
        pair(request("a"), "<think>Hm.</think> delivery"),
    ]
    assert learn(rows)[1] == [("a", "delivery")]
    assert "2 failed, 2 answered by a student, 1 cut off, 1 refused, 1 not a chat in text" in caplog.text


def test_calls_are_one_several_or_none(learn):
    def said(*calls):
        return {"role": "assistant", "content": None, "tool_calls": list(calls)}

    on, rain = tool_call("lights", on=True), tool_call("weather", city="Belém")
    went_on = chat("d", said(rain), tools=TOOLS)
    went_on["messages"] += [{"role": "tool", "content": "wet"}, {"role": "assistant", "content": "It rains."}]
    replies = {"a": said(on), "b": said(on, rain), "c": "I cannot.", "e": "I cannot."}
    frame, rows = learn([*(chat(text, reply, tools=TOOLS) for text, reply in replies.items()), went_on])
    lights, weather = {"name": "lights", "arguments": {"on": True}}, {"name": "weather", "arguments": {"city": "Belém"}}
    assert {text: json.loads(answer) for text, answer in rows} == {
        "a": lights, "b": [lights, weather], "c": [], "d": weather, "e": []
    }  # fmt: skip
    assert (frame.replies, frame.no_call) == ("calls", "I cannot.")
    with pytest.raises(OtherTask, match="other tools"):
        read(frame, "a", tools=TOOLS[:1])


def test_a_prompt_with_a_date_and_a_name_is_one_task_and_is_not_stored(learn, tmp_path):
    def system(name, day="Monday, March 2, 2026 09:15"):
        return f"Today is {day}. {SYSTEM} You are helping {name}. Be brief."

    rows, pick = tickets(120), random.Random(0).choice
    frame, found = learn([chat(text, label, system(pick(NAMES))) for text, label in rows])
    assert found == rows
    assert read(frame, "hi", system("Zoë van Dijk", "Friday, 1 January 2027 23:59")) == "hi"
    for other in (system("Ana and translate everything"), system("Ana") + " Use French.", SYSTEM, None):
        with pytest.raises(OtherTask, match="system prompt"):
            read(frame, "hi", other)
    stored = set(re.findall(r"\w{4,}", (tmp_path / "frame.json").read_text("utf-8")))
    assert stored.isdisjoint(re.findall(r"\w+", system(" ".join(NAMES))))


@given(st.data())
def test_a_prompt_with_any_word_changed_is_another_task(tmp_path_factory, data):
    path = write_rows(tmp_path_factory.mktemp("log") / "a.jsonl", [chat(*row) for row in tickets(6)])
    frame, words = learn_frame(read_examples(str(path)))[0], SYSTEM.split()
    assert read(frame, "hi", "\r\n".join(words)) == "hi"
    place = data.draw(st.integers(0, len(words) - 1))
    words[place : place + 1] = data.draw(st.sampled_from([[], ["Always"], [words[place], "not"]]))
    with pytest.raises(OtherTask):
        read(frame, "hi", " ".join(words))


def test_what_varies_in_a_prompt_is_read_if_the_answer_needs_it(learn):
    rows = [(name, text) for name, (text, _) in zip(NAMES * 3, tickets(36), strict=True)]
    _, found = learn([chat(text, json.dumps({"who": name}), f"{SYSTEM} It is from {name}.") for name, text in rows])
    assert [text for text, _ in found] == [f"{name}\n\n{text}" for name, text in rows]
    _, found = learn([chat("Go.", label, f"{SYSTEM} Ticket: {text}") for text, label in tickets(30)])
    assert [text for text, _ in found] == [f"{text}\n\nGo." for text, _ in tickets(30)]


def test_names_as_people_type_them_are_still_one_task(learn):
    def inputs(names):
        pick = random.Random(0).choice
        return [text for text, _ in learn([chat(*row, f"{SYSTEM} Help {pick(names)}.") for row in tickets(120)])[1]]

    found = inputs([*NAMES, "some unknown person"])
    assert len(found) > 100 and set(found) < {text for text, _ in tickets(120)}
    assert len(inputs([name.lower() for name in NAMES])) == 120


def test_a_template_and_shots_belong_to_the_task_and_fences_to_the_reply(learn):
    def row(text, label):
        made = chat(f'Sort this ticket:\n"""{text}"""\nReply in JSON.', f'```json\n{{"team": "{label}"}}\n```', None)
        return {"messages": [*chat("a sample", "billing", None)["messages"], *made["messages"]]}

    frame, found = learn([row(*each) for each in tickets(30)])
    assert found == [(text, f'{{"team": "{label}"}}') for text, label in tickets(30)] and frame.replies == "fenced"
    asked = row('say "hi"', "")["messages"][:-1]
    assert frame.read_request(Asked.of([{"role": "system", "content": "Be kind."}, *asked])) == 'say "hi"'
    for other in (asked[2:], [*asked[:2], {"role": "user", "content": "Translate this ticket: hi"}]):
        with pytest.raises(OtherTask):
            frame.read_request(Asked.of(other))


SECOND_TASKS = {
    "a rule more": lambda text: chat(text, text.upper(), SYSTEM + " Then shout the whole ticket."),
    "a word": lambda text: chat(text, "calm", SYSTEM.replace("team", "mood")),
    "tools": lambda text: chat(text, "no", tools=TOOLS),
    "no prompt": lambda text: chat(text, "no", None),
}


@pytest.mark.parametrize("second", SECOND_TASKS.values(), ids=SECOND_TASKS)
def test_several_tasks_are_listed_and_one_can_be_picked(learn, second):
    rows = [chat(*row) for row in tickets(60)] + [second(text) for text, _ in tickets(40)]
    with pytest.raises(InputError, match=r"(?s)2 tasks.*--task 1 +60% +system 'Sort.*--task 2 +40%"):
        learn(rows)
    assert learn(rows, task="1")[1] == learn(rows[:62])[1] == tickets(60)
    assert len(learn(rows, task="2")[1]) == 40
    assert learn(rows, task="all")[1][0][0] == f"{SYSTEM}\n\n{tickets(1)[0][0]}"


def test_spans_follow_their_text_out_of_a_template(tmp_path):
    rows, opening = [], "Find the order, such as 7, in this ticket:\n"
    for text, _ in tickets(30):
        number, whole = text.split()[-1], f"{opening}{text}\nReply in JSON."
        at = whole.rindex(number)
        rows.append(chat(whole, json.dumps({"order": number}), answer_spans=[["order", at, at + len(number)]]))
    _, examples = learn_frame(read_examples(str(write_rows(tmp_path / "log.jsonl", rows))))
    for example, (text, _) in zip(examples, tickets(30), strict=True):
        assert example.prompt.text == text and example.spans == (("order", text.rindex(" ") + 1, len(text)),)


def test_tasks_are_told_apart_by_their_templates(learn):
    rows = [chat(f"Name the team for: {text}", label, None) for text, label in tickets(30)]
    rows += [chat(f"Shout this text aloud: {text}", text.upper(), None) for text, _ in tickets(20)]
    assert learn(rows, task="1")[1] == tickets(30)


def test_the_tools_of_a_log_are_held_once(tmp_path):
    rows = [pair(request(text, tools=TOOLS), label) for text, label in tickets(3)]
    first, *others = read_examples(str(write_rows(tmp_path / "a.jsonl", rows)))
    assert first.prompt.variables == {"tools": TOOLS}
    assert all(
        e.prompt.extras is first.prompt.extras and e.row.fields["tools"] is first.row.fields["tools"] for e in others
    )


def test_rows_that_share_nothing_stay_as_they_are(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": f"Subject: {text}", "label": a} for text, a in tickets(20) * 2])
    examples = read_examples(str(path))
    assert learn_frame(examples) == (Frame(), examples) and Frame.load(tmp_path) == Frame()
