"""`alambique serve` on a decision model, through a client that sends and checks what the Decision Index kit does."""

import asyncio
import itertools
import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alambique import api
from alambique.decide import portable
from alambique.decide.model import load_decider
from alambique.decide.portable import Decider
from alambique.models.resolve import resolve
from alambique.serve.batching import Batcher
from alambique.serve.decisions import build_app
from alambique.serve.systemone import read_questions
from alambique.serve.web import BadRequest
from tests.commands import alambique, start
from tests.encoders import TOPICS, requests
from tests.serve.apps import running

KEY = "abre-te"
TOPIC = {"type": "choice", "criteria": dict.fromkeys(TOPICS)}


class Server:
    def __init__(self, process):
        self.process = process
        self.said = "".join(itertools.takewhile(lambda line: "Ctrl-C" not in line, process.stdout))
        assert self.said, process.communicate()
        self.address = re.search(r"http://(\S+)/v1", self.said)[1]

    def send(self, body, key=KEY, path="/v1/systemone"):
        content = json.dumps(body) if isinstance(body, dict) else body
        with closing(HTTPConnection(self.address, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, content, {"Authorization": f"Bearer {key}"})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def ask(self, state, **questions):
        status, text = self.send({"model": "default", "state": state, "questions": questions})
        assert status == 200, text
        return json.loads(text)


@contextmanager
def serving(model):
    process = start("serve", model, "--port", 0, env=os.environ | {"LLAMA_API_KEY": f"outra,{KEY}"})
    try:
        yield Server(process)
    finally:
        process.terminate()
        process.communicate(timeout=30)


@pytest.fixture(scope="module")
def server(mini):
    with serving(mini) as running:
        yield running


@pytest.fixture(scope="module")
def decider(mini):
    return load_decider(resolve(str(mini)))


def test_the_three_kinds_of_question_get_the_models_own_probabilities(server, mini):
    state, levels = {"texto": "please jazz now", "n": 1}, ["rain", "song", "rent"]
    reply = server.ask(
        state,
        team={"type": "choice", "instructions": "Which?", "criteria": {"play_music": "jazz", "GetWeather": None}},
        bug={"type": "noul", "instructions": {"is": "it"}},
        urgency={"type": "score", "instructions": "How much?", "criteria": levels},
    )
    model, answers = api.load(mini), reply["answers"]
    (team,) = model.decide([state], question="Which?", options=["play music: jazz", "GetWeather"])
    (bug,) = model.decide([state], question='{"is": "it"}', options=["yes", "no"])
    (urgency,) = model.decide([state], question="How much?", options=levels)
    shares = list(urgency.probabilities.values())

    def near(value):
        return pytest.approx(value, abs=1e-4)

    assert answers["team"] == {
        "type": "choice",
        "choice": "play_music",
        "confidence": near(team.confidence),
        "probabilities": near(dict(zip(["play_music", "GetWeather"], team.probabilities.values(), strict=True))),
    }
    assert answers["bug"] == {"type": "noul", "noul": near(bug.probabilities["yes"])}
    assert answers["urgency"] == {
        "type": "score",
        "score": near(shares[1] + 2 * shares[2]),
        "confidence": near(urgency.confidence),
        "probabilities": near(dict(zip("012", shares, strict=True))),
        "legend": dict(zip("012", levels, strict=True)),
    }
    assert reply["model"] == "mini" and reply["usage"]["input_tokens"] > 0 == reply["usage"]["output_tokens"]


def test_concurrent_clients_each_get_their_own_answer(server, mini):
    texts = [text for text, _ in requests(96, seed=2)]
    with ThreadPoolExecutor(32) as clients:
        replies = list(clients.map(lambda text: server.ask(text, topic=TOPIC)["answers"]["topic"], texts))
    for reply, expected in zip(replies, api.load(mini).decide(texts), strict=True):
        assert reply["probabilities"] == pytest.approx(expected.probabilities, abs=1e-4)


def test_waiting_requests_share_one_call_and_options_are_encoded_once(decider):
    calls = []

    def encode(passes):
        calls.append(len(passes))
        if len(calls) == 2:
            raise MemoryError
        return decider.encode(passes)

    async def rounds():
        batcher = Batcher(Decider(decider.layout, encode))
        bodies = [json.dumps({"state": f"jazz {n}", "questions": {"q": TOPIC}}).encode() for n in range(10)]
        asked = [list(read_questions(body, decider.layout).values()) for body in bodies]
        return [await asyncio.gather(*map(batcher.score, asked), return_exceptions=True) for _ in range(3)]

    first, failed, third = asyncio.run(rounds())
    assert calls == [10 + len(TOPICS), 10, 10]
    assert all(isinstance(each, MemoryError) for each in failed) and np.allclose(first, third, atol=1e-5)


def test_a_long_state_is_tokenised_once_and_holds_up_nobody(mini, monkeypatch):
    entered, go_on, long_texts = threading.Event(), threading.Event(), []

    def slow_encoder(tokenizer, real=portable._text_encoder):
        def encode(text, **options):
            if len(text) > 1000:
                long_texts.append(text)
                entered.set()
                go_on.wait(60)
            return real(tokenizer)(text, **options)

        return encode

    monkeypatch.setattr(portable, "_text_encoder", slow_encoder)
    body = {"state": "jazz" + " " * 5000 + "now", "questions": dict.fromkeys("abc", TOPIC)}
    with running(build_app(load_decider(resolve(str(mini))), "mini", [])) as client, ThreadPoolExecutor(1) as other:
        slow = other.submit(client.post, "/v1/systemone", json=body)
        assert entered.wait(60)
        assert client.post("/v1/systemone", json=one(TOPIC)).status_code == 200 and not slow.done()
        go_on.set()
        assert slow.result().status_code == 200 and len(long_texts) == 1


def one(question, state="jazz"):
    return {"state": state, "questions": {"q": question}}


REFUSED = {
    "cut JSON": (b'{"state": "a", ', 400, "Invalid JSON"),
    "not UTF-8": ('{"state": "ação"}'.encode("latin-1"), 400, "Invalid JSON"),
    "half a character": (b'{"state": "\\ud83d"}', 400, "Invalid JSON"),
    "deep": (b'{"state": ' + b"[" * 100_000, 400, "recursion limit"),
    "large": (one(TOPIC, "a" * 3_000_000), 413, "1,048,576 bytes"),
    "a list": (b"[]", 422, "the body: Input should be an object"),
    "no state": ({"questions": {"q": TOPIC}}, 422, "state: Field required"),
    "no questions": ({"state": "a", "questions": {}}, 422, "at least 1 item"),
    "many questions": ({"state": "a", "questions": dict.fromkeys(range(257), TOPIC)}, 422, "at most 256"),
    "unknown type": (one({"type": "rank"}), 422, "'choice', 'noul', 'score'"),
    "options as a list": (one(TOPIC | {"criteria": ["a", "b"]}), 422, "questions.q.choice.criteria"),
    "empty option": (one(TOPIC | {"criteria": {"a": None, " ": None}}), 422, "an option is empty"),
    "no text": (one(TOPIC, " "), 422, "no text"),
    # The kit takes these phrases for a limit of the model's.
    "long state": (one(TOPIC, "jazz " * 200), 422, "maximum context length"),
    "one option": (one(TOPIC | {"criteria": {"a": None}}), 422, "a choice needs at least two options"),
    "256 options": (one(TOPIC | {"criteria": dict.fromkeys(range(256))}), 422, "options per choice"),
    "11 levels": (one({"type": "score", "criteria": list("abcdefghijk")}), 422, "a score takes 2 to 10 levels"),
    "much work": (
        {
            "state": "a",
            "questions": dict.fromkeys(range(30), TOPIC | {"criteria": dict.fromkeys(range(255), "a " * 40)}),
        },
        413,
        "too many tokens: the questions",
    ),
}


@pytest.mark.parametrize(("body", "status", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_bad_request_is_told_its_cause_and_the_server_goes_on(server, body, status, cause):
    found, text = server.send(body)
    assert found == status and cause in json.loads(text)["error"]["message"]
    assert server.ask("jazz", topic=TOPIC)["answers"]["topic"]["choice"] == "play_music"


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["true", "a", "b"]), inner),
    max_leaves=6,
)


@given(VALUES, st.sampled_from(["choice", "noul", "score"]), VALUES, VALUES)
def test_any_json_is_answered_or_refused(decider, state, kind, instructions, criteria):
    body = json.dumps(one({"type": kind, "instructions": instructions, "criteria": criteria}, state))
    with suppress(BadRequest):
        question = read_questions(body.encode(), decider.layout)["q"]
        answer = question.answer(decider.cosines([question.passes])[0], decider)
        assert 0 <= answer["noul"] <= 1 if kind == "noul" else np.isclose(sum(answer["probabilities"].values()), 1)


def test_it_listens_on_loopback_and_only_the_page_needs_no_key(server):
    links = psutil.Process(server.process.pid).net_connections()
    assert {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert [server.send(one(TOPIC), key)[0] for key in ("", "fecha-te", "é", "outra")] == [401, 401, 401, 200]
    assert server.send(None, "", "/v1/models")[0] == 401
    assert json.loads(server.send(None, KEY, "/v1/models")[1])["data"][0]["options"] == sorted(TOPICS)
    (_, page), (_, script) = (server.send(None, "", path) for path in ("/", "/page.js"))
    assert "<textarea" in page and "textContent" in script and not re.search(r"HTML\b ?[=(]|\.write\(", script)


def test_an_onnx_release_is_served_and_ctrl_c_ends_it_quietly(mini, tmp_path):
    alambique("release", mini, "--format", "onnx", "--version", "1.0.0", "--out", tmp_path / "release")
    (expected,) = api.load(tmp_path / "release").decide(["rain today"])
    with serving(tmp_path / "release") as server:
        status, text = server.send(b"\xef\xbb\xbf" + json.dumps(one(TOPIC, "rain today")).encode())
        assert status == 200
        assert json.loads(text)["answers"]["q"]["probabilities"] == pytest.approx(expected.probabilities)
        server.process.send_signal(signal.SIGINT)
        assert server.process.communicate(timeout=30) == ("", "") and server.process.returncode == 0
