import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from alambique.config.schema import Distill
from alambique.data.tokens.batches import Batch
from alambique.data.tokens.shards import IGNORE
from alambique.logits.cache import SAMPLES, CachedTeacher
from alambique.logits.objective import Distillation, LiveTeacher
from alambique.logits.store import Store, bytes_per_token
from tests.commands import alambique, log_of, refused, sets, summary_of
from tests.conftest import SMOLLM2, SMOLLM2_COMMIT
from tests.corpora import documents, write_rows

CPU = torch.device("cpu")


def model(vocab_size, seed):
    torch.manual_seed(seed)
    shape = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "head_dim": 8,
        "initializer_range": 0.3,
    }
    return AutoModelForCausalLM.from_config(
        Qwen3Config(vocab_size=vocab_size, num_attention_heads=2, num_key_value_heads=1, **shape)
    )


def random_batch(rows, length):
    ids = torch.randint(40, (rows, length + 1), generator=torch.Generator().manual_seed(0))
    labels = ids[:, 1:].clone()
    labels[0, :4] = IGNORE
    return ids[:, :-1], labels, Batch(list(zip(ids[:, :-1].numpy(), labels.numpy(), strict=True)))


def gradient(loss, student):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(student.parameters()))])


@pytest.mark.parametrize(("final", "kl_weight"), [(None, 0.7), (0.3, 0.6)])
def test_the_loss_is_the_formula_in_float64_with_a_padded_teacher(final, kl_weight):
    student, teacher = model(40, 0), model(48, 1)
    inputs, labels, batch = random_batch(3, 10)
    settings = Distill(temperature=2.0, final_kl_weight=final)
    losses = Distillation(student, CPU, LiveTeacher(teacher, CPU), settings, 40)(batch, 0.25)
    ours, theirs = (each(inputs).logits.double()[labels != IGNORE][:, :40] for each in (student, teacher))
    p, q = (theirs.detach() / 2).softmax(-1), (ours / 2).softmax(-1)
    ce, kl = (
        torch.nn.functional.cross_entropy(ours, labels[labels != IGNORE], reduction="sum"),
        (p * (p / q).log()).sum(),
    )
    expected = 0.3 * ce + kl_weight * 4 * kl
    assert [losses[term].item() for term in ("loss", "ce", "kl")] == pytest.approx(
        [expected.item(), ce.item(), kl.item()], rel=1e-5
    )
    torch.testing.assert_close(gradient(losses["loss"], student), gradient(expected, student), atol=1e-4, rtol=1e-3)


def test_cached_targets_give_nearly_the_live_gradient_and_outlive_their_teacher():
    student, live = model(40, 0), LiveTeacher(model(48, 1), CPU)
    *_, batch = random_batch(16, 64)
    settings = Distill(ce_weight=0.0, temperature=1.5)

    def losses(teacher):
        return Distillation(student, CPU, teacher, settings, 40)(batch, 0.0)

    cached = CachedTeacher(lambda: live, ["this test"], 1.5, 40, CPU)
    full, sampled = losses(live), losses(cached)
    expected = gradient(full["loss"], student)
    assert sampled["kl"].item() == pytest.approx(full["kl"].item(), rel=0.02)
    assert (gradient(sampled["loss"], student) - expected).norm() < 0.15 * expected.norm()
    cached.store.flush()
    assert losses(CachedTeacher(lambda: 1 / 0, ["this test"], 1.5, 40, CPU))["loss"] == sampled["loss"]


@pytest.mark.parametrize("vocab_size", [4096, 151_669])
def test_the_store_is_exact_and_under_100_bytes_a_token(tmp_path, vocab_size):
    random = np.random.default_rng(0)
    rows = {key: (random.integers(vocab_size, size=(512, SAMPLES)), random.random(512)) for key in (-5, 7, 2**62)}
    store = Store(tmp_path)
    for key, entry in rows.items():
        store.put(key, *entry)
    store.flush()
    size = sum(file.stat().st_size for file in tmp_path.iterdir()) / (3 * 512)
    assert bytes_per_token(SAMPLES, vocab_size) < size < bytes_per_token(SAMPLES, vocab_size) + 1 <= 100
    (tmp_path / "part-torn.safetensors").write_bytes(b"torn")
    assert all(np.array_equal(Store(tmp_path).get(key)[0], tokens) for key, (tokens, _) in rows.items())


def test_a_cache_holds_only_the_rows_used_and_is_keyed_by_what_changes_them(tmp_path, tiny_recipe, trained):
    data = write_rows(tmp_path / "a.jsonl", documents(100, seed=21))

    def filled(name, *settings):
        command = "train", tiny_recipe, "--data", data, "--teacher", trained, *sets("distill.cache=true", *settings)
        done = alambique(*command, "--out", tmp_path / name, "--json")
        assert "Teacher cache: up to about" in done.err
        return done.json["teacher_cache"]["filled_tokens"] / done.json["tokens"]

    assert (filled("first"), filled("other student", "model.hidden=64", "train.batch=2")) == (1, 0)
    assert filled("warmer", "distill.temperature=2") == filled("int8", "distill.frozen=int8") == 1


@pytest.mark.parametrize(("budget", "cached"), [(("--steps", 2), False), (("--steps", 40), True)])
def test_an_automatic_cache_is_for_budgets_that_repeat_the_text(budget, cached, tmp_path, tiny_recipe, trained):
    data = write_rows(tmp_path / "a.jsonl", documents(12, seed=22))
    command = "train", tiny_recipe, "--data", data, "--teacher", trained, *budget, *sets("distill.cache=auto")
    done = alambique(*command, "--out", tmp_path / "run", "--json").json
    assert done["choices"]["cached_teacher"] == bool(done.get("teacher_cache")) == cached
    if cached:
        assert done["teacher_cache"]["filled_tokens"] < done["tokens"]


def test_a_student_takes_the_teachers_tokenizer_and_logs_both_terms(tmp_path, tiny_recipe, corpus, trained):
    alambique("train", tiny_recipe, "--data", corpus, "--teacher", trained, "--out", tmp_path / "run")
    assert summary_of(tmp_path / "run")["fingerprints"]["tokenizer"] == summary_of(trained)["fingerprints"]["tokenizer"]
    assert all(line["loss"] == pytest.approx(0.3 * line["ce"] + 0.7 * line["kl"]) for line in log_of(tmp_path / "run"))


def test_another_tokenizer_of_the_same_size_is_refused(tmp_path, tiny_recipe, corpus, trained):
    data = write_rows(tmp_path / "a.jsonl", [text.upper() for text in documents(150)])
    made = alambique("tokenizer", "--data", data, "--vocab-size", 384, "--out", tmp_path / "other", "--json")
    assert made.json["vocab_size"] == 384
    command = "train", tiny_recipe, "--data", corpus, "--teacher", trained, "--out", tmp_path / "run"
    assert "different tokenizers" in refused(*command, "--tokenizer", tmp_path / "other")
    base = shutil.copytree(trained / "model", tmp_path / "base")
    shutil.copy(tmp_path / "other" / "tokenizer.json", base)
    assert "different tokenizers" in refused(*command, "--base", base)
    assert not (tmp_path / "run").exists()


def test_a_hub_model_can_teach_and_a_large_gap_is_warned_of(tmp_path, tiny_recipe, corpus, smollm2):
    command = "train", tiny_recipe, "--data", corpus, "--teacher", f"{SMOLLM2}@{SMOLLM2_COMMIT}", "--steps", 2
    done = alambique(*command, "--out", tmp_path / "run", "--json")
    assert "times the student's size" in done.err and done.json["fingerprints"]["teacher"] == SMOLLM2_COMMIT
