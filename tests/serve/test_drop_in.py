"""`serve` in the place of an API, through the real openai client."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from fastapi import Response
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from alambique.decide.model import load_decider
from alambique.models.resolve import resolve
from alambique.serve import drop_in
from alambique.serve.call_log import CallLog
from alambique.serve.fallback import Fallback
from alambique.serve.routing import route
from alambique.serve.web import BadRequest
from alambique.task.calls import is_from_serve
from alambique.task.example import read_examples
from alambique.task.frame import Frame, learn_frame
from tests.commands import refused
from tests.corpora import write_rows
from tests.logs import SYSTEM, TOOLS, chat, completion, request, tickets, tool_call
from tests.serve.apps import BigModel, Knows, running, streamed

STORED = Path(__file__).parents[1] / "stored"
RELEASE = STORED / "format-1-job" / "job" / "release"
KEY = "sk-the-big-models"
ON, RAIN = {"name": "lights", "arguments": {"on": True}}, {"name": "weather", "arguments": {"city": "Belém"}}
LABELS = [chat(*row) for row in tickets(10)]
CALLS = [
    chat(text, {"role": "assistant", "tool_calls": [tool_call("lights")]} if label == "billing" else text, tools=TOOLS)
    for text, label in tickets(10)
]


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serve a student that knows `answers`, in the frame of `rows`."""
    monkeypatch.setenv("ALAMBIQUE_API_KEY", KEY)

    def start(rows=LABELS, answers=None, fallback=True, keys=(), audit=0.0, model=None, decider=None):
        frame = learn_frame(read_examples(str(write_rows(tmp_path / "rows.jsonl", rows))))[0] if rows else Frame()
        student, big, log, behind = Knows(answers or {"refund": "billing"}), BigModel(), tmp_path / "log.jsonl", None
        if fallback:
            url = fallback if isinstance(fallback, str) else str(stack.enter_context(running(big.app)).base_url)
            proxy = Fallback(url, model)
            behind = drop_in.BigModel(proxy, CallLog(log, proxy.without_key), audit)
        app = drop_in.build_app(drop_in.Student("tickets", student, frame, decider), behind, keys)
        http = stack.enter_context(running(app))
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="the-apps-own", max_retries=0)

        def post(body, **options):
            return http.post("/v1/chat/completions", json=body, **options)

        return SimpleNamespace(student=student, big=big, log=log, frame=frame, http=http, client=client, post=post)

    with ExitStack() as stack:
        yield start


def ask(server, body, stream=False):
    """Return the reply as the openai client puts it together."""
    if not stream:
        return server.client.chat.completions.create(**body)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**body, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.get_final_completion()


def metrics_of(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.parametrize("stream", [False, True])
def test_the_student_answers_when_sure_and_the_big_model_otherwise(serve, stream):
    server = serve()
    sure, unsure = (ask(server, request(text, temperature=2), stream) for text in ("refund", "hm"))
    assert (sure.choices[0].message.content, sure.choices[0].finish_reason) == ("billing", "stop")
    assert sure.alambique == {"answered_by": "student", "confidence": 0.99, "sure": True}
    assert unsure.choices[0].message.content == "delivery" and server.student.read == ["refund", "hm"]
    assert unsure.alambique == {"answered_by": "fallback", "confidence": 0.25}
    (logged,) = server.frame.apply(read_examples(str(server.log)))
    assert (logged.prompt.text, logged.answer, logged.origin, is_from_serve(logged)) == (
        "hm",
        "delivery",
        "teacher",
        True,
    )
    found = metrics_of(server)
    assert found["alambique_coverage",] == 0.5 and found["alambique_requests_total", "fallback", "unsure"] == 1
    assert found["alambique_request_seconds_count", "student"] == 1
    assert [model.id for model in server.client.models.list()] == ["tickets"]


@pytest.mark.parametrize("stream", [False, True])
def test_calls_come_as_tool_calls_and_json_in_the_logs_fences(serve, stream):
    server = serve(CALLS, {"on": ON, "both": [ON, RAIN], "thanks": []})
    for text, expected in (("on", [ON]), ("both", [ON, RAIN])):
        choice = ask(server, request(text, tools=TOOLS), stream).choices[0]
        calls = [call.function for call in choice.message.tool_calls]
        assert [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls] == expected
        assert choice.finish_reason == "tool_calls" and choice.message.content is None
    # The log's replies without a call were prose, which only the big model can write.
    assert ask(server, request("thanks", tools=TOOLS), stream).alambique["answered_by"] == "fallback"
    fenced = serve([chat(text, '```json\n{"a": 1}\n```') for text, _ in tickets(6)], {"x": {"a": "é"}})
    assert ask(fenced, request("x"), stream).choices[0].message.content == '```json\n{"a": "é"}\n```'
    plain = ask(fenced, request("x", response_format={"type": "json_object"}), stream)
    assert plain.choices[0].message.content == '{"a": "é"}'


IMAGE = [{"type": "text", "text": "on"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
RESULT = [{"role": "assistant", "tool_calls": [tool_call("lights")]}, {"role": "tool", "content": "on"}]
OTHER_TASKS = {
    "another system prompt": request("on", "Translate to French.", tools=TOOLS),
    "no system prompt": request("on", None, tools=TOOLS),
    "other tools": request("on", tools=TOOLS[:1]),
    "no tools": request("on"),
    "not all text": request(IMAGE, tools=TOOLS),
    "not the user's": {"messages": [*request("on")["messages"], *RESULT], "tools": TOOLS},
    "earlier turns": {"messages": [*chat("a", "b")["messages"], {"role": "user", "content": "on"}], "tools": TOOLS},
    "tool_choice": request("on", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}),
    "several choices": request("on", tools=TOOLS, n=2),
    "over 100 characters": request("on" * 99, tools=TOOLS),
}


def test_another_tasks_request_goes_to_the_big_model_or_gets_a_400(serve):
    alone, backed = serve(CALLS, {"on": ON}, fallback=False), serve(CALLS, {"on": ON})
    for cause, body in OTHER_TASKS.items():
        reply = alone.post(body)
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
        assert backed.post(body).json()["alambique"] == {"answered_by": "fallback", "confidence": None}
    assert alone.post(request("hm", tools=TOOLS)).json()["alambique"]["sure"] is False
    assert backed.post(request("a" * 2_000_000)).json()["alambique"]["answered_by"] == "fallback"
    assert alone.post(request("a" * 2_000_000)).status_code == 413


def test_a_student_without_a_system_prompt_ignores_one_but_keeps_to_a_schema(serve):
    server = serve(None, {"refund": {"team": "billing"}}, fallback=False)

    def status(**properties):
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return server.post(request("refund", response_format=wanted)).status_code

    assert (status(team={}), status(mood={})) == (200, 400) and server.student.read == ["refund"] * 2


def test_a_day_that_may_follow_from_the_prompts_date_is_left_to_the_big_model(serve):
    rows = [chat(text, label, f"Today is 2026-03-01. {SYSTEM}") for text, label in tickets(6)]
    server = serve(rows, dict.fromkeys(["tomorrow", "on 2026-03-02"], "2026-03-02"))
    marks = [
        server.post(request(t, f"Today is 2027-08-09. {SYSTEM}")).json()["alambique"] for t in server.student.answers
    ]
    assert [mark["answered_by"] for mark in marks] == ["fallback", "student"]


def test_a_request_and_its_reply_pass_unchanged_and_each_key_stays_with_its_server(serve):
    server, sent = serve(), b'{ "messages":[{"role":"user","content":"\\u00e9"}], "seed": 1.0, "model":"big"}'
    reply = server.http.post("/v1/chat/completions", content=sent, headers={"Authorization": "Bearer mine", "X-A": "b"})
    ((headers, body),) = server.big.got
    assert body == sent and headers["authorization"] == f"Bearer {KEY}" and "x-a" not in headers
    assert reply.text.replace('"alambique":{"answered_by":"fallback","confidence":null},', "") == json.dumps(
        completion("delivery")
    )
    server.big.reply = Response(f'{{"error": "slow down, {KEY}"}}', 429, {"Retry-After": "7"})
    reply = server.post(request("hm", stream=True))
    assert (reply.status_code, reply.headers["retry-after"], reply.json()) == (
        429,
        "7",
        {"error": "slow down, (the key)"},
    )
    server.big.reply = Response("", 307, {"Location": "/v1/chat/completions"})
    assert server.post(request("hm")).status_code == 502 and len(server.big.got) == 3
    server.big.reply = Response(json.dumps(completion(f"I got {KEY}")))
    assert KEY not in server.post(request(KEY)).text + server.log.read_text("utf-8")
    assert len(server.log.read_text("utf-8").splitlines()) == 2 and not server.log.stat().st_mode & 0o077
    renamed = serve(model="bigger")
    renamed.post(request("hm"))
    assert json.loads(renamed.big.got[0][1]) == request("hm") | {"model": "bigger"}


def test_a_streamed_call_is_logged_whole_and_a_broken_stream_is_an_error(serve):
    server = serve(CALLS, {"on": ON})
    first = {"index": 0, "id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city": '}}
    rest = {"index": 0, "function": {"arguments": '"Belém"}'}}
    server.big.reply = streamed([{"role": "assistant", "tool_calls": [first]}, {"tool_calls": [rest]}], "tool_calls")
    ask(server, request("rain?", tools=TOOLS), stream=True)
    server.big.reply = streamed([{"role": "assistant", "content": "I"}], breaks=True)
    with pytest.raises(openai.APIError, match="broke off"):
        ask(server, request("hm", tools=TOOLS), stream=True)
    assert [json.loads(each.answer) for each in read_examples(str(server.log))] == [RAIN]


def test_a_fallback_that_is_down_is_an_error_and_sure_answers_go_on(serve):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = serve(fallback=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        reply = server.post(request("hm"))
    assert reply.status_code == 502 and "the fallback cannot be reached" in reply.text and "billing" not in reply.text
    assert server.post(request("refund")).status_code == 200


@pytest.mark.parametrize("kept", [5, 300])
def test_a_log_that_a_kill_cut_short_is_read_and_continued(serve, kept):
    server = serve()
    server.post(request("first"))
    server.post(request("sécond"))
    whole = server.log.read_bytes()
    server.log.write_bytes(whole[: whole.index(b"\n") + kept])
    assert len(read_examples(str(server.log))) == 1
    server.post(request("térceiro"))
    assert [each.prompt.text for each in server.frame.apply(read_examples(str(server.log)))] == ["first", "térceiro"]


def test_an_audit_measures_agreement_and_logs_only_the_big_models_answer(serve):
    server = serve(answers={"refund": "billing", "lost": "delivery", "late": "delivery"}, audit=1.0)
    for text, label in server.student.answers.items():
        assert ask(server, request(text), stream=True).choices[0].message.content == label
    deadline = time.monotonic() + 60
    while sum(count for key, count in metrics_of(server).items() if key[0] == "alambique_audits_total") < 3:
        assert time.monotonic() < deadline
    assert metrics_of(server)["alambique_agreement",] == pytest.approx(2 / 3)
    assert [each.answer for each in read_examples(str(server.log))] == ["delivery"] * 3


def test_only_this_origin_or_a_key_may_spend_the_fallbacks_money(serve):
    server, keyed = serve(), serve(keys=["abre-te"])
    for headers in ({"Origin": "https://example.org"}, {"Origin": "null"}, {"Host": "example.org"}):
        assert server.post(request("hm"), headers=headers).status_code == 403
    assert not server.big.got
    assert server.post(request("hm"), headers={"Origin": str(server.http.base_url)}).status_code == 200
    assert [keyed.post(request("hm")).status_code, keyed.http.get("/metrics").status_code] == [401, 401]
    assert keyed.post(request("hm"), headers={"Authorization": "Bearer abre-te", "Host": "a.lan"}).status_code == 200


def test_a_slow_request_holds_up_nobody(serve):
    server, entered, go_on = serve(), threading.Event(), threading.Event()
    predict = server.student.predict

    def slowly(texts):
        if texts == ["slow"]:
            entered.set()
            go_on.wait(60)
        return predict(texts)

    server.student.predict = slowly
    with ThreadPoolExecutor(1) as other:
        slow = other.submit(server.post, request("slow"))
        assert entered.wait(60)
        assert server.http.get("/health").status_code == server.post(request("refund")).status_code == 200
        assert not slow.done()
        go_on.set()


def test_a_decision_models_own_api_stands_beside_the_chat_api(serve):
    server = serve(decider=load_decider(resolve(str(STORED / "format-1-models" / "decider"))))
    asked = {"state": "jazz", "questions": {"q": {"type": "choice", "criteria": {"a": None, "b": None}}}}
    assert server.http.post("/v1/systemone", json=asked).json()["answers"]["q"]["probabilities"].keys() == {"a", "b"}
    assert server.http.get("/v1/models").json()["data"][0]["options"] and "Options" in server.http.get("/decide").text
    assert server.post(request("refund")).status_code == 200


KEYS = [
    "role",
    "content",
    "type",
    "text",
    "function",
    "name",
    "schema",
    "json_schema",
    "required",
    "properties",
    "tool_calls",
    "arguments",
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["user", "system", "on", "\ud83d", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(["messages", "tools", "tool_choice", "response_format", "n"]), VALUES))
def test_any_body_is_routed_or_refused(changes):
    for frame in (Frame(), Frame(reads_all=True, replies="calls")):
        try:
            assert (
                route(json.dumps(request("on") | changes).encode(), frame, Knows({"on": ON})).reason != "student_failed"
            )
        except BadRequest as error:
            assert error.status == 400


def test_flags_that_cannot_work_are_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMA_API_KEY", raising=False)
    rows, fallback = write_rows(tmp_path / "rows.jsonl", LABELS), ("--port", 0, "--fallback", "http://127.0.0.1:9/v1")
    assert "Set LLAMA_API_KEY" in refused("serve", RELEASE, *fallback, "--host", "0.0.0.0")
    assert "something other than a log" in refused("serve", RELEASE, *fallback, "--log", rows)
    assert "Give --fallback URL too" in refused("serve", RELEASE, "--log", rows)
    assert "Give a release of distill" in refused("serve", STORED / "format-1-models" / "decider", *fallback)


@pytest.mark.filterwarnings("ignore:deprecated")  # This is the client's word for /completions.
def test_a_real_student_before_a_real_llama_server_survives_a_kill(serving, tmp_path):
    text, answer = "A avó comprou a canção à noite.", {"quem": "A avó", "onde": "à noite"}
    with (
        serving(RELEASE / "job-Q8_0.gguf") as big,
        serving(RELEASE, "--fallback", big.url, "--log", tmp_path / "log.jsonl") as server,
    ):
        create = server.client().chat.completions.create
        own = server.client().completions.create(model="any", prompt=text)
        assert json.loads(own.choices[0].text) == answer
        with ThreadPoolExecutor(4) as clients:
            for reply in clients.map(lambda _: create(**request(text, None, temperature=0)), range(8)):
                assert json.loads(reply.choices[0].message.content) == answer
        chunks = list(create(**request(text, None, temperature=0, logprobs=True, stream=True)))
        server.process.kill()
    assert chunks[0].alambique["answered_by"] == "fallback"
    assert json.loads(read_examples(str(tmp_path / "log.jsonl"))[-1].answer) == answer
