"""`chat --judge`, against the real llama-server, and against a server of our own for what goes wrong."""

import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from alambique.serve import judge
from tests.commands import refused


def completion(content):
    return 200, json.dumps({"choices": [{"message": {"role": "assistant", "content": content}}]})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        self.server.asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.answer(*self.server.answers.pop(0))

    def answer(self, status, body):
        self.server.heard.append(f"{self.path}\n{self.headers}")
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if body.startswith("<") else "application/json")
        self.send_header("X-Should-Retry", "false")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv(judge.KEY, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.answers, server.asked, server.heard = ["grande"], [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def transcript(request):
    return [turn["content"] for turn in json.loads(request["messages"][-1]["content"].partition("\n")[0])]


def test_each_reply_is_assessed_with_what_came_before_it(chat, tuned, server):
    server.answers = [completion("<think>hm</think>GOOD"), completion("WRONG\x1b]0;x\x07\r\n\nEra o café.\ud800")]
    outcome = chat(tuned, "João\nA menina", "--judge", server.url)
    assert outcome.out == "um pão\njudge: GOOD\na canção\njudge: WRONG]0;x\njudge: Era o café.\n"
    assert transcript(server.asked[1]) == ["João", "um pão", "A menina", "a canção"]
    assert server.asked[0]["model"] == "grande" and server.heard[-1].startswith("/v1/chat/completions\n")


def test_a_real_server_judges(chat, serving, monkeypatch, tmp_path, tuned, trained):
    monkeypatch.setattr(judge, "MAX_TOKENS", 8)
    roomy = shutil.copytree(trained / "model", tmp_path / "juiz")  # it talks nonsense, but has room for the question
    config = json.loads((roomy / "config.json").read_text()) | {"max_position_embeddings": 2048}
    (roomy / "config.json").write_text(json.dumps(config))
    with serving(roomy, LLAMA_API_KEY="abre-te", LLAMA_ARG_TOP_K="1") as real:
        assert "refused access (401). Put its key in" in chat(tuned, "João", "--judge", real.url).err
        monkeypatch.setenv(judge.KEY, "abre-te")
        outcome = chat(tuned, "João", "--judge", real.url)
    assert outcome.out.startswith("um pão\njudge: ") and len(outcome.out) < 200 and "warning" not in outcome.err


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((500, '{"error": {"message": "no\\u001b room for segredo"}}'), "answered 500: 'no\\x1b room for (the key)'"),
        ((200, "<html>"), "does not answer as"),
        ((200, "{"), "does not answer as"),
        ((200, '{"choices": []}'), "does not answer as"),
        (completion(["a"]), "does not answer as"),
        (completion(None), "empty answer"),
    ],
)
def test_a_judge_that_fails_does_not_lose_the_conversation(chat, monkeypatch, tuned, server, answer, said):
    monkeypatch.setenv(judge.KEY, "segredo")
    server.answers = [answer, completion("GOOD")]
    outcome = chat(tuned, "João\nA menina", "--judge", server.url + "/v1/")
    assert outcome.out == "um pão\na canção\njudge: GOOD\n" and said in outcome.err
    assert transcript(server.asked[1])[:2] == ["João", "um pão"]


def test_nor_does_one_that_is_down(chat, tuned):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        outcome = chat(tuned, "João", "--judge", f"http://127.0.0.1:{closed.getsockname()[1]}", "--judge-model", "a")
    assert outcome.out == "um pão\n" and "cannot be reached" in outcome.err


def test_only_the_judges_own_key_goes_to_it(chat, monkeypatch, tuned, server):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "alheio")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: alheio")
    server.answers = [completion("GOOD")] * 2
    chat(tuned, "João", "--judge", server.url)
    monkeypatch.setenv(judge.KEY, "segredo\n")
    chat(tuned, "João", "--judge", server.url)
    assert "alheio" not in "".join(server.heard) and "Bearer segredo" in server.heard[-1]


def test_one_of_several_models_must_be_chosen(chat, tuned, server):
    server.models, server.answers = ["a", "b"], [completion("GOOD")]
    assert "several models ('a', 'b')" in refused("chat", tuned, "--judge", server.url)
    chat(tuned, "João", "--judge", server.url, "--judge-model", "b")
    assert server.asked[0]["model"] == "b"
    assert "Give --judge URL" in refused("chat", tuned, "--judge-model", "b")


@pytest.mark.parametrize("url", ["", "127.0.0.1:{}", "ftp://127.0.0.1:{}", "http://a:segredo@127.0.0.1:{}", "http://["])
def test_a_bad_address_is_refused_and_not_repeated(tuned, server, url):
    said = refused("chat", tuned, "--judge", url.format(server.server_port))
    assert said.startswith("error: --judge") and "segredo" not in said and not server.heard
