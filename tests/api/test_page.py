"""Run the examples of docs/python.md."""

import re
from functools import partial
from pathlib import Path

from alambique import api
from alambique.cli.demo_task import orders
from tests.commands import alambique
from tests.corpora import SUBJECTS, documents, write_rows
from tests.encoders import TOPICS, requests, write_labelled

PAGE = Path(__file__).parents[2] / "docs" / "python.md"


def test_the_examples_run(tmp_path, monkeypatch, bert, tiny_recipe):
    def train_tiny(recipe, *, overrides=(), train=api.train, **keywords):
        if recipe == "dinah-mini":
            quick = {"optimizer.adamw_lr": 0.005, "decision.scale": 20, "train.precision": "fp32"}
            return train(recipe, base=bert, device="cpu", overrides=quick | dict(overrides), **keywords)
        return train(tiny_recipe, steps=80, overrides={"data.context": 64} | dict(overrides), **keywords)

    monkeypatch.setattr(api, "train", train_tiny)
    monkeypatch.setattr(api, "distill", partial(api.distill, overrides={"fields.encoder": False, "budget.steps": 2}))
    write_rows(tmp_path / "pedidos.jsonl", orders(30))
    monkeypatch.chdir(tmp_path)
    write_labelled(tmp_path / "intents.csv", requests(400))
    write_rows(tmp_path / "corpus" / "contos.jsonl", documents(100))
    write_rows(tmp_path / "held-out.jsonl", documents(12, seed=1))
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        exec(example, scope)

    assert scope["result"]["n"] == 80 and scope["result"]["accuracy"] > 0.6
    assert scope["decision"].choice == "GetWeather" and scope["decision"].probabilities.keys() == TOPICS.keys()
    assert [scope["score"]] == alambique("eval", "runs/nano", "--text", "held-out.jsonl", "--json").json["results"]
    assert len(scope["texts"]) == 2 and any(subject in "".join(scope["texts"]) for subject in SUBJECTS)
    assert "frase" in scope["message"] and not (tmp_path / "runs" / "refused").exists()
    for name, pattern in (("intents", "model.safetensors"), ("nano", "*Q8_0.gguf")):
        alambique("verify", f"releases/{name}")
        assert list((tmp_path / "releases" / name).glob(pattern))
    assert (
        not scope["answer"].sure
        and "cliente" in scope["answer"].value
        and (tmp_path / "pedidos/release/model.onnx").exists()
    )
