"""The drop-in job from end to end: a log goes in, the same endpoint comes out, and its log makes the next version."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai
import pytest

from alambique import api
from alambique.students.loading import open_predictor
from tests.commands import start
from tests.corpora import write_rows
from tests.distill.test_verdict import WORDS, rows_of
from tests.distill.test_versions import JOB, team_of, tickets
from tests.logs import SYSTEM, TOOLS, completion, pair, request, tool_call
from tests.stand_in_teacher import sentences, stand_in_teacher

STORED = Path(__file__).parents[1] / "stored"
PROMPT = " ".join([SYSTEM, *(f"Rule {word}: keep the heliotrope ledger private." for word in WORDS[:50])])
WEATHER = [f"weather in {WORDS[n]} for {WORDS[n + 150]}" for n in range(150)]
LIGHTS = [f"{WORDS[n]} {WORDS[-n]} lamp {state}" for n in range(75) for state in ("on", "off")]
# The first log has nothing like these, so its student is unsure of them.
SHOUTED = [f"{WORDS[n]} {WORDS[n + 60]} {WORDS[n + 120]}" for n in range(60)]


def called(text):
    if text.startswith("weather"):
        return "weather", {"city": text.split()[2]}
    return "lights", {"on": not text.endswith("off")}


def big_reply(text):
    name, arguments = called(text)
    return {"role": "assistant", "content": None, "tool_calls": [tool_call(name, **arguments)]}


@contextmanager
def served(release, *flags):
    environment = {key: value for key, value in os.environ.items() if key != "LLAMA_API_KEY"}
    process = start("serve", release, "--port", 0, *flags, env=environment)
    try:
        yield re.search(r"http://\S+/v1", process.stdout.readline())[0]
    finally:
        process.terminate()
        process.communicate(timeout=30)


def test_a_log_of_tool_calls_is_served_and_the_servers_log_makes_the_next_version(tmp_path):
    log = [pair(request(text, PROMPT, tools=TOOLS), big_reply(text)) for text in WEATHER + LIGHTS]
    first = api.distill(data=write_rows(tmp_path / "calls.jsonl", log), out=tmp_path / "v1", accuracy=0.8, **JOB)
    known = [row["prompt"] for row in rows_of(tmp_path / "v1" / "train.jsonl")[::10]]
    with (
        stand_in_teacher() as big,
        served(first["release"], "--fallback", big.url, "--log", tmp_path / "unsure.jsonl") as url,
    ):
        big.behave = lambda text, *_: (200, completion(big_reply(text), "tool_calls"))
        client, answered_by = openai.OpenAI(base_url=url, api_key="none", max_retries=0), {}
        for text, system in [*((text, PROMPT) for text in known + SHOUTED), ("lamp off", "Translate into French.")]:
            reply = client.chat.completions.create(**request(text, system, tools=TOOLS))
            (call,) = reply.choices[0].message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == called(text)
            answered_by[text] = reply.alambique["answered_by"]
    # Rows of one template have nearly one confidence, so the threshold may fall on either side of them.
    sure = [each.sure for each in api.load(first["release"]).predict(known)]
    assert [answered_by[text] == "student" for text in known] == sure and sum(sure) >= len(known) / 3
    assert big.asked() == [text for text, who in answered_by.items() if who == "fallback"]
    assert big.asked()[-1] == "lamp off" and set(SHOUTED) <= set(big.asked())

    second = api.distill(data=tmp_path / "unsure.jsonl", from_=tmp_path / "v1", out=tmp_path / "v2", **JOB)
    assert second["rows"] == first["rows"] | {"train": first["rows"]["train"] + len(SHOUTED)}
    assert (tmp_path / "v2/release/frame.json").read_bytes() == (tmp_path / "v1/release/frame.json").read_bytes()
    for file in filter(Path.is_file, [*(tmp_path / "v1").rglob("*"), *(tmp_path / "v2").rglob("*")]):
        assert not re.search(b"swordfish|heliotrope", file.read_bytes()), file


def test_a_label_student_also_answers_the_decision_api(tmp_path):
    log = [pair(request(row["text"]), row["label"]) for row in tickets(200)]
    release, text = api.distill(data=log, out=tmp_path / "job", **JOB)["release"], tickets(1, seed=9)[0]["text"]
    question = {"type": "choice", "criteria": dict.fromkeys(["billing", "delivery", "returns"])}
    with served(release) as url, httpx2.Client(trust_env=False) as client:
        decided = client.post(f"{url}/systemone", json={"state": text, "questions": {"team": question}}).json()
        chatted = client.post(f"{url}/chat/completions", json=request(text)).json()
    assert decided["answers"]["team"]["choice"] == chatted["choices"][0]["message"]["content"] == team_of(text)
    assert decided["answers"]["team"]["confidence"] == pytest.approx(chatted["alambique"]["confidence"], abs=1e-4)


@pytest.mark.parametrize("kind", ["fields", "decision", "generator", "gguf"])
def test_every_kind_of_student_answers_from_many_threads_as_it_does_from_one(kind, tmp_path, request):
    model = shutil.copytree(STORED / "format-1-job" / "job" / "release", tmp_path / "release")
    if kind == "fields":
        rows = rows_of(STORED / "format-1-job" / "job" / "train.jsonl")
        model = api.train("field-words", data=rows, steps=20, out=tmp_path / "run").path
    elif kind == "gguf":
        request.getfixturevalue("llama_cpp")
        model = next(model.glob("*.gguf"))
    elif kind == "decision":
        model = STORED / "format-1-models" / "decider"
    with open_predictor(str(model), "cpu") as predictor, ThreadPoolExecutor(16) as threads:
        alone = [predictor.predict([text])[0] for text in sentences(48)]
        together = [found for (found,) in threads.map(lambda text: predictor.predict([text]), sentences(48))]
    assert [each.value for each in together] == [each.value for each in alone]
    assert [each.confidence for each in together] == pytest.approx([each.confidence for each in alone], abs=0.02)
    assert len({each.confidence for each in alone}) > 1
