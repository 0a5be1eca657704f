"""Nothing that was paid for is lost or changed, in whichever way a server fails."""

import json
import threading
import time

import pytest

from alambique import api
from alambique.backends import requests
from alambique.backends.remote import Api, Role
from alambique.errors import InputError
from tests.commands import alambique, refused
from tests.corpora import write_rows
from tests.stand_in_teacher import answered, cutting_prompts, extracted, failure, reasoning, reply, right, sentences
from tests.teacher.outputs import TEXTS, expected, rows_of

OLLAMA = {"system_fingerprint": "fp_ollama"}
ROW_FAILURES = {
    "flagged": failure(403, "Your input was flagged by moderation"),
    "an error in a 200": (200, {"error": {"message": "flagged upstream"}}),
    "a 502 in a 200": (200, {"error": {"message": "flagged upstream", "code": 502}}),
    "too large for the rate limit": failure(429, "Request too large for flagged: Limit 30000, Requested 50000"),
    "a 429 in other words": failure(429, "flagged"),
    "always a 500": failure(500, "flagged"),
    "always a 503": failure(503, "flagged"),
    "a list": (400, [{"error": {"message": "flagged", "code": 400}}]),
    "a string": (400, {"error": "flagged"}),
    "a bare string": (400, "flagged"),
    "FastAPI's": (422, {"detail": [{"loc": ["body", "messages"], "msg": "flagged"}]}),
    "no message": (200, {"choices": [{"finish_reason": "stop"}]}),
    "no choice": (200, {"choices": []}),
    "ended by an error": reply('{"quem": "Ana"}', "error"),
    "ended for want of resources": reply('{"quem": "Ana"}', "insufficient_system_resource"),
}


@pytest.mark.parametrize("outcome", ROW_FAILURES.values(), ids=ROW_FAILURES)
def test_a_row_that_fails_blocks_no_run_and_is_asked_again(teacher, command, outcome):
    bad = [TEXTS[0], TEXTS[25]]
    teacher.behave = lambda text, *_: outcome if text in bad else right(text)
    for _ in range(2):
        done = alambique(*command)
        assert rows_of(command[-1]) == expected([text for text in TEXTS if text not in bad])
        assert "Set aside 2 rows" in done.err and ("flagged" in done.err) == ("flagged" in str(outcome))
    teacher.behave = right
    assert alambique(*command, "--json").json["asked"] == 2 and rows_of(command[-1]) == expected()


def test_many_flagged_rows_together_do_not_stop_the_rest(teacher, command):
    teacher.behave = lambda text, *_: failure(403, "flagged") if text in TEXTS[:30] else right(text)
    for _ in range(2):
        alambique(*command)
        assert rows_of(command[-1]) == expected(TEXTS[30:])


@pytest.mark.parametrize(
    "outcome",
    [
        failure(400, "No models loaded"),
        failure(400, "Your credit balance is too low"),
        failure(402, "Payment required"),
        failure(429, "You exceeded your current quota", code="insufficient_quota"),
    ],
)
def test_a_server_that_stops_answering_stops_the_run_and_marks_no_row(teacher, command, outcome):
    teacher.behave = lambda text, *_: right(text) if text in TEXTS[:5] else outcome
    assert outcome[1]["error"]["message"] in alambique(*command, expect=1).err
    assert not command[-1].exists() and len(teacher.requests) < 30
    teacher.behave = right
    assert alambique(*command, "--json").json["asked"] == 35 and rows_of(command[-1]) == expected()


@pytest.mark.parametrize("end", ["SAFETY", "RECITATION", "content_filter: PROHIBITED_CONTENT"])
def test_a_filtered_answer_is_neither_learned_nor_paid_for_again(teacher, command, end):
    teacher.behave = lambda text, *_: reply(extracted(text), end if text == TEXTS[3] else "STOP")
    assert alambique(*command, "--json").json["set_aside"] == {"refused": 1}
    assert alambique(*command, "--json").json["asked"] == 0


def test_the_label_whose_rows_were_lost_is_named(teacher, tmp_path):
    topics = {"saúde": "o remédio da farmácia custou", "viagem": "o voo para Lisboa atrasou", "casa": "a pia vazou por"}
    rows = [{"text": f"{words} {number}", "label": label} for label, words in topics.items() for number in range(12)]
    truth = {row["text"]: row["label"] for row in rows}
    teacher.behave = lambda text, *_: (
        failure(403, "flagged")
        if truth.get(text) == "saúde" and not text.endswith(" 1")
        else reply(truth.get(text, "oi"))
    )
    data = write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in truth])
    done = alambique("label", teacher.url, "--data", data, "--labels", ",".join(topics), "--out", tmp_path / "o.jsonl")
    assert "look like those of 'saúde'," in done.err


@pytest.mark.parametrize(("context", "body"), [(4096, None), (3000, None), (300, OLLAMA)])
def test_a_prompt_that_the_server_cut_is_not_learned(teacher, tmp_path, context, body):
    teacher.behave = cutting_prompts(context, body)
    teacher.pages["/api/ps"] = {"models": [{"name": "grande:latest", "context_length": context}]}
    fitting, long = (TEXTS[0] + " e" * (context + more - len(TEXTS[0].split())) for more in (-4, 500))
    result = api.label(teacher.url, data=[{"text": text} for text in (fitting, long)], out=tmp_path / "out.jsonl")
    assert [row["text"] for row in rows_of(tmp_path / "out.jsonl")] == [fitting]
    assert "only a part of the prompt" in rows_of(tmp_path / "out.jsonl.set-aside")[0]["reply"] and result["set_aside"]


def test_a_chat_whose_first_turns_were_dropped_is_not_learned(teacher, tmp_path):
    teacher.behave = cutting_prompts(300, OLLAMA)
    teacher.pages["/api/ps"] = {"models": [{"name": "grande", "context_length": 300}]}
    turns = [[("user", "e " * words), ("assistant", "sim"), ("user", TEXTS[0])] for words in (200, 295)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    api.label(teacher.url, data=chats, out=tmp_path / "out.jsonl")
    assert [row["messages"] for row in rows_of(tmp_path / "out.jsonl")] == [chats[0]["messages"]]


@pytest.mark.parametrize("switch", ["reasoning_effort", "chat_template_kwargs"])
def test_reasoning_is_turned_off_where_the_server_allows(teacher, command, switch):
    other = ({"reasoning_effort", "chat_template_kwargs"} - {switch}).pop()
    reasons = reasoning(50_000, switch)
    teacher.behave = lambda *asked: (
        failure(400, f"Unrecognized argument: {other}") if other in asked[2] else reasons(*asked)
    )
    alambique(*command)
    assert rows_of(command[-1]) == expected() and len(teacher.requests) == 42


def test_reasoning_that_cannot_be_turned_off_gets_more_room_once(teacher, command):
    teacher.behave = reasoning(5000)
    result = alambique(*command, "--json").json
    assert rows_of(command[-1]) == expected() and len(teacher.requests) == 42
    assert result["completion_tokens"] == 40 * 5000 + 2 * 2048


def test_a_teacher_that_never_ends_is_stopped_early_and_asked_again_with_more_room(teacher, command):
    teacher.behave = reasoning(50_000)
    assert "--request max_tokens" in alambique(*command, expect=1).err and len(set(teacher.asked())) == 16
    alambique(*command, "--request", "max_tokens=60000")
    assert rows_of(command[-1]) == expected()


def test_one_long_row_leaves_the_limit_of_the_others_alone(teacher, command):
    def vllm(text, _, request):
        if text == TEXTS[0] and request.get("max_tokens", 0) > 600:
            return failure(400, "'max_tokens' or 'max_completion_tokens' is too large: 2048. This model's maximum…")
        return right(text)

    teacher.behave = vllm
    alambique(*command)
    limits = {request["messages"][-1]["content"]: request.get("max_tokens") for request in teacher.requests}
    assert rows_of(command[-1]) == expected() and limits == dict.fromkeys(TEXTS, 2048) | {TEXTS[0]: 512}


def test_the_options_of_openais_reasoning_models_are_found_once(teacher, command):
    def strict(text, _, request):
        if "max_tokens" in request:
            return failure(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return failure(400, "Unsupported value: 'temperature'") if "temperature" in request else right(text)

    teacher.behave = strict
    alambique(*command)
    assert len(teacher.requests) == 42 and teacher.requests[-1]["max_completion_tokens"] == 2048


@pytest.mark.parametrize(
    "outcome", [failure(500, "System role not supported"), failure(400, "roles must alternate"), failure(400, "No.")]
)
def test_a_template_without_a_system_role_is_told_in_the_first_message(teacher, command, outcome):
    teacher.behave = lambda text, _, request: outcome if request["messages"][0]["role"] == "system" else right(text)
    alambique(*command, "--system", "Extraia.")
    assert rows_of(command[-1]) == expected() and len(teacher.requests) == 41
    assert all(text.startswith("Extraia.\n\n") for text in teacher.asked()[1:])


@pytest.mark.parametrize(
    ("body", "flags", "most"),
    [(OLLAMA, (), 1), ({"timings": {}}, (), 3), (OLLAMA, ("--concurrency", 5), 5), ({}, (), 8)],
)
def test_as_many_requests_fly_as_the_server_has_slots(teacher, command, body, flags, most):
    full = threading.Event()

    def behave(text, *_):
        if teacher.flying >= most:
            time.sleep(0.02)  # One request too many would arrive now.
            full.set()
        if text != TEXTS[0]:
            full.wait(60)
        return reply(extracted(text), body=body)

    teacher.behave, teacher.pages["/props"] = behave, {"total_slots": 3}
    alambique(*command, *flags)
    assert teacher.most_flying == most


def test_a_teacher_under_the_baseline_is_not_paid_for_the_rest(teacher, command, tmp_path):
    texts = [text for text in sentences(120) if text not in TEXTS][:40]
    truth = {text: "raro" if number % 8 == 0 else "comum" for number, text in enumerate(texts)}
    examples = write_rows(tmp_path / "e.jsonl", [{"text": text, "label": label} for text, label in truth.items()])
    teacher.behave = lambda *_: reply("raro")
    assert "always answering 'comum'" in alambique(*command, "--examples", examples, expect=1).err
    assert not set(teacher.asked()) & set(TEXTS)
    teacher.behave = lambda text, *_: reply(truth.get(text, "comum"))
    assert alambique(*command, "--examples", examples, "--system", "Melhor.", "--json").json["examples"]["score"] == 1


def test_max_requests_counts_retries_and_earlier_runs(teacher, command, tmp_path):
    teacher.behave = lambda text, attempt, _: failure(503) if attempt == 1 else right(text)
    examples = write_rows(tmp_path / "e.jsonl", answered([text for text in sentences(80) if text not in TEXTS]))
    command = *command[:-2], "--examples", examples, *command[-2:]
    for _ in range(2):
        result = alambique(*command, "--max-requests", 41, "--json").json
        assert len(teacher.requests) == result["requests"] == 41
        assert result["written"] + result["not_asked"] == 40 and result["written"] and not result["set_aside"]
    alambique(*command, "--max-requests", 1000)
    assert rows_of(command[-1]) == expected()


def test_request_fields_go_into_every_body(teacher, command):
    fields = "max_tokens=77", "reasoning_effort=high", 'provider={"only": ["a"]}', "temperature=null"
    teacher.behave = lambda text, *_: reply(extracted(text), reasoning="Hm.")
    alambique(*command, *(word for pair in fields for word in ("--request", pair)))
    sent = {json.dumps(request | {"messages": None}, sort_keys=True) for request in teacher.requests}
    wanted = {"max_tokens": 77, "reasoning_effort": "high", "provider": {"only": ["a"]}}
    assert list(map(json.loads, sent)) == [wanted | {"model": "grande", "messages": None}]
    assert "--api-model" in refused(*command, "--request", "model=x")
    assert "KEY=VALUE" in refused(*command, "--request", "max_tokens")


@pytest.mark.parametrize("outcome", [failure(429, "Too many tokens, please wait"), failure(504, "It took too long")])
def test_a_busy_server_is_not_taken_for_a_long_row(teacher, command, outcome):
    teacher.behave = lambda text, attempt, _: outcome if attempt == 1 else right(text)
    alambique(*command)
    assert rows_of(command[-1]) == expected()


def test_a_retry_after_beyond_our_patience_stops_the_run_at_once(teacher, command):
    teacher.behave = lambda *_: (*failure(429), {"Retry-After": "86400"})
    assert "again later" in alambique(*command, expect=1).err and len(teacher.requests) == 1


def test_an_outage_that_lasts_stops_the_run(teacher, command, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_SECONDS", 0)
    teacher.behave = lambda *_: failure(503)
    assert "again later" in alambique(*command, expect=1).err


def test_a_key_goes_over_plain_http_to_another_host_only_if_asked(monkeypatch):
    role = Role("API", "the URL", "--api-model", "SOME_KEY")  # Making a client sends nothing.
    assert Api("http://teacher.invalid/v1", role, 0).client.api_key == "none"
    monkeypatch.setenv("SOME_KEY", "abre-te")
    with pytest.raises(InputError, match="ALAMBIQUE_ALLOW_HTTP=1"):
        Api("http://teacher.invalid/v1", role, 0)
    for url in ("https://teacher.invalid/v1", "http://localhost:1/v1", "http://[::1]:1/v1"):
        assert Api(url, role, 0).client.api_key == "abre-te"
    monkeypatch.setenv("ALAMBIQUE_ALLOW_HTTP", "1")
    assert Api("http://teacher.invalid/v1", role, 0).client.api_key == "abre-te"
