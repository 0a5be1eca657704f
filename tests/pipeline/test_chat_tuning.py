import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from alambique.data.tokens.batches import Batch
from alambique.data.tokens.chat import AnswerEncoder
from alambique.data.tokens.shards import pack
from alambique.kernels.fast import speed_up
from alambique.models.resolve import resolve
from alambique.trainer.objective import CrossEntropy
from tests.commands import alambique, log_of, refused, sets, summary_of, weights_of
from tests.corpora import documents, sentence, write_rows


def conversations(count, seed=0):
    rng = random.Random(seed)
    turns = ([("user", sentence(rng)), ("assistant", "na praça")] for _ in range(count))
    return [{"messages": [{"role": role, "content": content} for role, content in pair]} for pair in turns]


@pytest.fixture(scope="module")
def tune(tmp_path_factory, tiny_recipe, trained):
    data = write_rows(tmp_path_factory.mktemp("chats") / "chats.jsonl", conversations(120))
    settings = sets("data.context=64", "data.pack=true", "optimizer.adamw_lr=0.01", "train.valid_steps=100")
    return "train", tiny_recipe, "--base", trained, "--data", data, *settings


@pytest.fixture(scope="module")
def tuned(tune, tmp_path_factory):
    run = tmp_path_factory.mktemp("tuned") / "run"
    alambique(*tune, "--steps", 60, "--out", run)
    return run


def test_a_base_without_a_template_learns_to_chat_in_plain_transformers(tuned, trained):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tuned / "model")
    asked = conversations(1, seed=9)[0]["messages"][:1]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    ids = inputs["input_ids"][0].tolist()
    assert ids == AnswerEncoder(resolve(str(tuned)).vocabulary).prompt([("user", asked[0]["content"])])
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0, len(ids) :]) == "na praça<|im_end|>"
    text = documents(1)[0]
    assert tokenizer.encode(text) == resolve(str(trained)).vocabulary.encode(text)
    assert summary_of(tuned)["parameters"] == model.num_parameters()


def test_tuning_reports_its_cost_on_the_text_that_the_base_was_validated_on(tuned, trained):
    (cost,) = summary_of(tuned)["text_cost"]
    assert cost["data"] == "corpus" and cost["against"]["bpb"] == pytest.approx(summary_of(trained)["valid_bpb"], 0.05)
    assert cost["against"]["difference"] == pytest.approx(cost["bpb"] - cost["against"]["bpb"])
    assert cost["against"]["difference"] > 0


def test_watched_text_is_reported_by_file(tune, tmp_path):
    files = [str(write_rows(tmp_path / f"{name}.jsonl", documents(3, seed))) for seed, name in enumerate(["pt", "en"])]
    printed = alambique(*tune, "--steps", 1, *sets(f"data.watch={files}"), "--out", tmp_path / "run").out
    costs = summary_of(tmp_path / "run")["text_cost"]
    scored = alambique("eval", tmp_path / "run", "--text", files[0], "--text", files[1], "--json").json["results"]
    assert [cost["bpb"] for cost in costs] == pytest.approx([result["bpb"] for result in scored], rel=1e-4)
    assert all(
        f"Raw text {name}.jsonl: {cost['bpb']:.4f}" in printed for name, cost in zip(["pt", "en"], costs, strict=True)
    )


def test_packed_rows_are_fuller_and_resume_exactly(tune, tuned, tmp_path):
    alambique(*tune, "--steps", 6, *sets("data.pack=false"), "--out", tmp_path / "loose")
    assert log_of(tuned)[5]["tokens"] > 1.5 * log_of(tmp_path / "loose")[5]["tokens"]
    alambique(*tune, "--steps", 60, "--pause-after", 1e-9, "--out", tmp_path / "run", expect=75)
    alambique(*tune, "--steps", 60, "--out", tmp_path / "run")
    assert weights_of(tmp_path / "run") == weights_of(tuned)


def test_a_chat_model_teaches_a_student_through_packed_rows(tune, tuned, tmp_path):
    def first_step(name, *more):
        alambique(*tune, "--teacher", tuned, "--steps", 1, *sets(*more), "--out", tmp_path / name)
        return log_of(tmp_path / name)[0]["kl"]

    assert first_step("cached", "distill.cache=true") == pytest.approx(first_step("live"), rel=0.05)


def test_an_adapter_cannot_be_given_chat_tokens(tune, tmp_path):
    assert "no chat template" in refused(*tune, *sets("lora.rank=2"), "--out", tmp_path / "run")


@pytest.mark.parametrize(
    ("kind", "fast"),
    [
        *((kind, False) for kind in ("llama", "qwen2", "qwen3", "mistral", "gpt2", "gpt_neox", "phi3", "smollm3")),
        *((kind, False) for kind in ("olmo2", "gemma2", "bloom")),
        *((kind, True) for kind in ("llama", "qwen3")),
    ],
)
def test_no_attention_crosses_between_packed_examples(kind, fast):
    """Loss and gradients are those of transformers on each example alone."""
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    shape |= {"intermediate_size": 32, "vocab_size": 64, "pad_token_id": None, "initializer_range": 0.3}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **shape)).eval()
    examples = [torch.randint(64, (length,)) for length in (9, 2, 40, 5, 13, 3)]
    losses = [
        torch.nn.functional.cross_entropy(model(e[None, :-1]).logits[0], e[1:], reduction="sum") for e in examples
    ]
    expected = torch.autograd.grad(sum(losses), list(model.parameters()))
    if fast:
        speed_up(model)
    batch = Batch([(example[:-1].numpy(), example[1:].numpy()) for example in examples], [2, 1, 3])
    objective = CrossEntropy(model, torch.device("cpu"))
    loss = objective(batch[:1], 0)["loss"] + objective(batch[1:3], 0)["loss"]
    assert loss.item() == pytest.approx(sum(losses).item(), rel=1e-5)
    for found, wanted in zip(torch.autograd.grad(loss, list(model.parameters())), expected, strict=True):
        torch.testing.assert_close(found, wanted, atol=2e-3, rtol=1e-3)


@given(st.lists(st.integers(1, 50), max_size=60))
def test_packing_places_every_example_once_and_leaves_no_two_rows_that_would_fit_in_one(lengths):
    rows = pack(lengths, 50)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    sizes = sorted(int(np.take(lengths, row).sum()) for row in rows)
    assert max(sizes, default=0) <= 50 and (len(sizes) < 2 or sizes[0] + sizes[1] > 50)


def test_the_order_of_packing_is_part_of_the_checkpoint_format():
    assert pack([3, 9, 5, 1, 5, 6, 2, 4], 10) == [[1, 3], [5, 7], [2, 4], [0, 6]]


def test_the_mochat_recipes_are_planned_before_their_data_is_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, chat = (alambique("train", name, "--dry-run", "--json").json for name in ("mochat-base", "mochat-chat"))
    assert base["parameters"] == chat["parameters"] == pytest.approx(1.4e9, rel=0.02)
    assert (base["tokens_per_step"], base["steps"]) == (1_048_576, 5460)
    assert [stage["start"] * 5460 for stage in base["mixture"]] == [0, 4641]
    assert list(base["mixture"][1]["shares"].values()) == pytest.approx([0.281, 0.498, 0.06, 0.161])
    assert chat["steps"] * chat["tokens_per_step"] == pytest.approx(2.05e9, rel=0.001)
    assert chat["mixture"][0]["shares"]["chat-pt"] == 0.615
    assert "mochat-base: no such folder" in refused("train", "mochat-chat", "--base", "./x/mochat-base", "--dry-run")
    assert "data/en: no such file" in refused("train", "mochat-base", "--out", "run")


def test_data_replaces_a_built_in_recipes_folders_and_their_gates(trained, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = "--base", trained, "--data", corpus, *sets("data.context=64", f"gates.text-pt.data={corpus}")
    assert "its files are all validation files" in refused("train", "laptop-chat", *given, "--dry-run")
    chats = write_rows(tmp_path / "chats.jsonl", conversations(20))
    planned = alambique("train", "laptop-chat", *given, "--data", chats, "--dry-run", "--json")
    assert planned.json["gates"] == ["text-pt"]
    assert "without the gates replies-pt, replies-en, text-en" in planned.err


def test_the_laptop_pair_runs_from_the_folders_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, language in enumerate(("pt", "en")):
        write_rows(tmp_path / f"data/{language}/a.jsonl", documents(20, seed))
        write_rows(tmp_path / f"data/valid/{language}/a.jsonl", documents(1, seed + 5))
        write_rows(tmp_path / f"data/chat-{language}/a.jsonl", conversations(20, seed))
        write_rows(tmp_path / f"data/valid/chat-{language}/a.jsonl", conversations(1, seed + 5))
    small = "--steps", 1, *sets("data.context=48"), "--json"
    alambique("train", "laptop-base", *small, *sets("model.layers=1"), "--out", "runs/laptop-base")
    summary = alambique("train", "laptop-chat", *small, "--out", "runs/laptop-chat", expect=1).json
    assert [gate["value"] is None for gate in summary["gates"]] == [False] * 4
    assert [cost["data"] for cost in summary["text_cost"]] == ["en", "pt"]
    assert alambique("train", "laptop-base", "--data", "data/pt", "--dry-run", "--json").json["mixture"] == []
