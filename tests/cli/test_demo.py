import shlex
import socket

from alambique.cli import demo
from alambique.cli.demo_text import python_manual
from tests.commands import alambique, refused


def test_the_demo_goes_all_the_way_without_a_network_by_commands_that_can_be_repeated(tmp_path, monkeypatch, corpus):
    connect = socket.socket.connect

    def no_network(self, address):
        assert address[0] == "127.0.0.1", "the demo reached for the network"  # A release is checked in llama-server.
        connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", no_network)
    monkeypatch.setattr(demo, "FEWEST_MINUTES", 0.1)
    out = tmp_path / "meu demo"
    done = alambique("demo", "--data", corpus, "--minutes", 0.1, "--out", out, "--device", "cpu", "--json")
    assert [model["model"] for model in done.json["models"]] == ["teacher", "student"]
    assert done.json["gguf"] == str(out / "release" / "student-Q8_0.gguf")
    page = (out / "report.html").read_text("utf-8")
    assert done.json["report"] == str(out / "report.html") and "taught by teacher" in page
    assert all(f"{model['bpb']:.4f}" in page for model in done.json["models"])
    alambique("verify", out / "adapter-release")
    task, seen = done.json["task"], (out / "orders.jsonl").read_text("utf-8")
    assert task["n"] == demo.TASK_TEST_ROWS and len(task["answers"]) == demo.TASK_SHOWN
    assert all(answer["input"] not in seen for answer in task["answers"])
    printed = [shlex.split(line)[2:] for line in done.err.splitlines() if line.startswith("$ alambique train")]
    assert (
        all("already ended" in alambique(*command).err for command in printed[:3]) and printed[3][1] == "field-linear"
    )
    assert all(command[command.index("--device") + 1] == "cpu" for command in printed) and task["score"] > 0.8
    assert "other --data or --minutes" in refused("demo", "--out", out)


def test_every_python_ships_enough_text():
    text = "".join(demo.without_repeats(python_manual()))
    assert len(text) > 1_000_000 and text.count('The "while" statement is used for repeated execution') == 1
