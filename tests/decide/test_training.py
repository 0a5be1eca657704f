"""The decision objective on the common trainer."""

import json
import random

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from alambique.config.schema import Distill
from alambique.decide.batches import DecisionBatch
from alambique.decide.calibration import calibrate
from alambique.decide.dataset import held_out_rows
from alambique.decide.encoder import load_encoder, span_vectors
from alambique.decide.fields import Row
from alambique.decide.model import ENCODERS, lay_out, load_decider, stored_layout
from alambique.decide.objective import DecisionLoss
from alambique.decide.portable import Head, Pass, weigh
from alambique.models.resolve import resolve
from alambique.runs.folder import RunFolder
from alambique.runs.state import State
from tests.commands import alambique, log_of, refused, sets, summary_of, weights_of
from tests.corpora import write_rows
from tests.encoders import TOPICS, requests, write_labelled


def accuracy(run, data):
    return alambique("eval", run, "--decisions", data, "--json").json["results"][0]["accuracy"]


@pytest.mark.parametrize("name", ["mini", "joint"])
def test_both_recipes_learn_and_report_what_eval_finds(request, name, unseen):
    run = request.getfixturevalue(name)
    summary = summary_of(run)
    assert summary["base_valid_accuracy"] < 0.6 and accuracy(run, unseen) > 0.95
    assert summary["held_out"] and "valid_bpb" not in summary
    assert accuracy(run, run / "inputs" / "decisions.jsonl") == summary["valid_accuracy"]
    assert log_of(run)[-1]["valid_accuracy"] == summary["valid_accuracy"]


@pytest.mark.parametrize("name", ["mini", "joint"])
def test_transformers_alone_gives_the_same_probabilities(request, name):
    run = request.getfixturevalue(name)
    model, report = AutoModel.from_pretrained(run / "model", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    texts = "[CLS] please now for me the today my some soon again [SEP]", "[OPT] book table [SEP]", "[OPT] pay [SEP]"
    parts = [tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids for text in texts]
    with torch.no_grad():
        if name == "joint":
            states = model(torch.cat(parts, 1)).last_hidden_state[0].split([part.shape[1] for part in parts])
        else:
            states = [model(part).last_hidden_state[0] for part in parts]
    state, *options = (each.double().mean(0) for each in states)
    expected = (model.config.decision["scale"] * torch.cosine_similarity(state, torch.stack(options))).softmax(0)
    asked = "--state", texts[0][6:-6], "--option", "book table", "--option", "pay"
    found = alambique("decide", run, *asked, "--json").json["probabilities"]
    assert np.log(list(found.values())) == pytest.approx(expected.log().numpy(), abs=1e-3)


def test_an_untrained_model_is_its_bases_own_similarity(tmp_path, train, bert):
    alambique(*train(tmp_path / "run", *sets("optimizer.adamw_lr=1e-12"), steps=1))
    model, tokenizer = AutoModel.from_pretrained(bert), AutoTokenizer.from_pretrained(bert)
    with torch.no_grad():
        inputs = (tokenizer(text, return_tensors="pt") for text in ("rain now", "get weather", "pay bill"))
        state, *options = (model(**each).last_hidden_state[0].mean(0) for each in inputs)
    decider = load_decider(resolve(str(tmp_path / "run")))
    (cosines,) = decider.cosines([decider.layout.lay_out("rain now", "", ["GetWeather", "pay_bill"])])
    assert cosines == pytest.approx(torch.cosine_similarity(state, torch.stack(options)).numpy(), abs=1e-5)


@pytest.mark.parametrize("kind", ENCODERS)
def test_every_family_gives_padded_passes_the_vectors_that_they_have_alone(kind):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    encoder = AutoModel.from_config(AutoConfig.for_model(kind, vocab_size=20, pad_token_id=1, **shape)).eval()
    passes = [Pass((2, 5, 6, 7, 3), ((0, 2), (3, 5))), Pass((4, 3), ((0, 2),)), Pass((9,) * 90, ((0, 90),))]
    alone = [encoder(torch.tensor([ids]))[0][0, start:stop].mean(0) for ids, spans in passes for start, stop in spans]
    torch.testing.assert_close(span_vectors(encoder, passes), torch.nn.functional.normalize(torch.stack(alone)))


@pytest.mark.parametrize("live", [True, False])
def test_the_loss_and_its_gradient_follow_the_formula(mini, joint, live):
    rows = [
        Row(
            "please now", "", ("pay_bill", "song", "rain"), {"song": 0.75, "rain": 0.25}, {"song": 0.2, "pay_bill": 0.8}
        ),
        Row("soon", "for me?", ("rent", "jazz"), {"rent": 1.0}, {"rent": 0.5, "jazz": 0.3, "not offered": 0.2}),
    ]
    student, teacher = resolve(str(mini)), load_decider(resolve(str(joint)), "cpu")
    encoder, settings = load_encoder(student, torch.device("cpu")), Distill(temperature=2.0)
    objective = DecisionLoss(encoder, stored_layout(student), settings, teacher if live else None)
    found, expected = objective(DecisionBatch(rows, [1, 1]), 0.0)["loss"], 0
    for row in rows:
        logits = objective.logits([row])[0].double()
        if live:
            taught = torch.tensor(teacher.layout.head.scale * teacher.cosines([lay_out(teacher.layout, row)])[0])
        else:
            taught = torch.tensor([row.stored.get(option, 0.0) for option in row.options]).log()
        wanted = torch.tensor([row.answer.get(option, 0.0) for option in row.options]).double()
        kl = torch.nn.functional.kl_div((logits / 2).log_softmax(0), (taught.double() / 2).softmax(0), reduction="sum")
        expected = expected - 0.3 * wanted @ logits.log_softmax(0) + 0.7 * 4 * kl
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    weight = encoder.get_input_embeddings().weight
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, weight)[0] for loss in (found, expected)), atol=1e-3, rtol=1e-3
    )


def test_a_student_learns_from_a_teacher_or_from_what_it_wrote(tmp_path, train, joint, unseen):
    texts = [text for text, _ in requests(300, seed=2)]
    mislabelled = write_labelled(tmp_path / "a.csv", zip(texts, [*TOPICS][::-1] * 75, strict=True))
    alambique(*train(tmp_path / "live", "--teacher", joint, *sets("distill.ce_weight=0"), data=mislabelled, steps=70))
    stored = tmp_path / "stored.json"
    stored.write_text(alambique("decide", joint, "--data", write_rows(tmp_path / "b.jsonl", texts), "--json").out)
    alambique(*train(tmp_path / "stored", *sets("distill.temperature=2"), data=stored))
    for run in (tmp_path / "live", tmp_path / "stored"):
        assert accuracy(run, unseen) > 0.9 and log_of(run)[-1]["kl"] < log_of(run)[0]["kl"] / 2


def test_calibration_finds_the_true_scale_and_doubts_what_is_far_from_every_option():
    rng, options = np.random.default_rng(0), tuple("abcde")
    cosines = list(rng.uniform(0.2, 0.8, (3000, 5)))
    head = Head("separate", 8, 0, 0, 0, 20.0, (10.0, -1.0))
    drawn = [rng.choice(options, p=np.exp(8 * each) / np.exp(8 * each).sum()) for each in cosines]
    rows = [Row("", "", options, {label: 1.0}, {}) for label in drawn]
    fitted = calibrate(head, rows, cosines, held_out=True)
    assert fitted.scale == pytest.approx(8, rel=0.1) and calibrate(head, rows, cosines, held_out=False).scale == 20
    (_, near), (_, far) = (weigh(np.array([0.8, 0.5]) - distance, fitted) for distance in (0, 0.7))
    assert far < near - 0.1


def test_what_is_left_out_or_lopsided_is_said(tmp_path, train):
    unknown = [("rain", "雨"), ("snow", "雪")]  # The tokenizer reads both labels as its unknown token.
    rows = [("song " * 200, "pay_bill"), *unknown, *((f"bill {number}", "pay_bill") for number in range(18))]
    rows += rows[3:13]
    err = alambique(*train(tmp_path / "run", data=write_labelled(tmp_path / "a.csv", rows), steps=1)).err
    assert "'pay_bill' dominates, in 93%" in err
    assert "cannot tell '雨' from '雪'" in err
    assert "too long: 1 row. The first is" in err and "line 2: the state and question take 202 tokens" in err
    assert "validation uses the training rows" in err and summary_of(tmp_path / "run")["held_out"] is False


def test_validation_rows_are_never_trained_on(tmp_path, train, intents):
    valid = write_labelled(tmp_path / "valid.csv", requests(3))
    plan = alambique(*train(tmp_path / "run", "--valid", valid, "--dry-run", "--json"))
    assert "397 decisions among 4 options; left out: 3" in plan.err and plan.json["fits"]
    assert 16 * 5 <= plan.json["tokens_per_step"] <= 16 * 8


def test_an_adapter_is_merged_into_a_plain_encoder_and_bf16_trains_too(tmp_path, train, bert):
    run = tmp_path / "run"
    summary = alambique(*train(run, *sets("lora.rank=4", "train.precision=bf16"), steps=5), "--json").json
    assert summary["trainable_parameters"] < summary["parameters"] / 5
    ours, base = (AutoModel.from_pretrained(folder).encoder.state_dict() for folder in (run / "model", bert))
    ranks = {int(torch.linalg.matrix_rank(ours[name] - base[name], atol=1e-5)) for name in base if base[name].ndim == 2}
    assert ranks == {4}


def test_sources_without_weights_mix_by_their_rows(tmp_path, train, intents):
    other = write_rows(
        tmp_path / "a.jsonl", [{"state": f"rain {n}", "options": ["a", "b"], "label": n % 2} for n in range(99)]
    )
    sources = [f'{{name="{name}", path={json.dumps(str(path))}}}' for name, path in (("x", intents), ("y", other))]
    run = tmp_path / "run"
    alambique(*train(run, *sets(f"data.sources=[{','.join(sources)}]"), steps=1))
    rows = State.read(run / "checkpoint" / "state.safetensors").position
    assert (rows["x"]["rows"], rows["y"]["rows"]) == (13, 3)
    assert "Give --option" in refused("decide", run, "--state", "rain")


def test_a_sweep_ranks_by_validation_loss(tmp_path, train):
    _, *command = train(tmp_path / "sweep", "--over", "optimizer.adamw_lr=1e-9,0.005", steps=10)
    best, worst = alambique("sweep", *command, "--json").json["runs"]
    assert best["settings"] == {"optimizer.adamw_lr": 0.005} and best["valid_accuracy"] > worst["valid_accuracy"]
    assert "valid_accuracy" in alambique("sweep", *command).out


def test_a_gate_judges_decisions(tmp_path, train, unseen):
    gate = f'gates=[{{name="g", task="decisions", data={json.dumps(str(unseen))}, at_least=0.9}}]'
    assert "gate g" in alambique(*train(tmp_path / "run", *sets(gate), steps=1), expect=1).err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["distill.cache=true"], "distill.cache"),
        (["lora.frozen=int8"], "lora.frozen"),
        (["data.pack=true"], "data.pack"),
        (["tokenizer.chat=true"], "tokenizer.chat"),
        (["train.objective=lm"], "[decision]"),
        (["distill.temperature=2"], "has no teacher"),
        (["data.context=4"], "Raise data.context"),
    ],
)
def test_meaningless_pairs_are_refused(tmp_path, train, settings, words):
    assert words in refused(*train(tmp_path / "run", *sets(*settings)))
    assert not (tmp_path / "run").exists()


def test_a_model_of_the_wrong_kind_is_refused_by_every_command(
    tmp_path, train, mini, trained, tiny_recipe, corpus, intents
):
    out, version = ("--out", tmp_path / "out"), ("--version", "1.0.0")
    for command in (
        ("generate", mini, "Era"),
        ("eval", mini, "--text", corpus),
        ("release", mini, "--format", "gguf", *version, *out),
        ("train", tiny_recipe, "--data", corpus, "--base", mini, *out),
        ("train", tiny_recipe, "--data", corpus, "--teacher", mini, *out),
    ):
        assert "is a decision model" in refused(*command)
    for command in (
        ("decide", trained, "--state", "a"),
        ("eval", trained, "--decisions", intents),
        ("release", trained, "--format", "onnx", *version, *out),
        train(tmp_path / "out", "--teacher", trained),
    ):
        assert "not a decision model" in refused(*command)
    assert "starts from an encoder" in refused(*train(tmp_path / "out", base=trained))
    assert "starts from" in refused("train", tiny_recipe, "--data", intents, *sets("train.objective=decision"), *out)


def test_an_encoder_given_for_a_language_model_is_called_that(bert, intents, tmp_path):
    for command in (
        ("generate", bert, "Era"),
        ("eval", bert, "--text", intents),
        ("vocab", bert, "--data", intents, "--out", tmp_path / "out"),
    ):
        assert "is a BertModel, not a causal language model" in refused(*command)


def near_copies():
    words = ["".join(random.Random(n).choices("abcdefgh", k=4)) for n in range(500)]
    texts = [" ".join(random.Random(n).sample(words, 8)) for n in range(150)]
    return [(text + end, [*TOPICS][n % 3]) for n, text in enumerate(texts) for end in ("", "!")]


def test_near_copies_validate_together(tmp_path, train):
    alambique(*train(tmp_path / "run", data=write_labelled(tmp_path / "a.csv", near_copies()), steps=1))
    held = {row.state for row in held_out_rows(RunFolder(tmp_path / "run"))}
    assert len(held) >= 10 and held == {text.rstrip("!") + end for text in held for end in ("", "!")}


def test_a_paused_run_keeps_the_validation_rows_that_it_began_with(tmp_path, train, monkeypatch):
    data = write_labelled(tmp_path / "a.csv", near_copies())
    with monkeypatch.context() as patch:
        patch.setattr("alambique.decide.dataset._spare", lambda rows, *_: rows[:30])  # Runs of format 1 chose so.
        alambique(*train(tmp_path / "unbroken", data=data, steps=4))
        alambique(*train(tmp_path / "run", "--pause-after", 1e-6, data=data, steps=4), expect=75)
    alambique(*train(tmp_path / "run", data=data, steps=4))
    assert weights_of(tmp_path / "run") == weights_of(tmp_path / "unbroken")
