import json
import shutil
from decimal import Decimal

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from alambique import api
from alambique.backends import replies
from alambique.backends.loaded import LoadedModel
from alambique.backends.replies import greedy_replies
from alambique.errors import InputError
from alambique.evals.tasks.last_word import wrote
from alambique.models.forward import PLAIN_HEADS
from alambique.models.resolve import resolve
from alambique.task.matching import MATCHES, final_number, likeliest_match
from tests.commands import alambique, refused, sets
from tests.corpora import SUBJECTS, documents, write_rows

ANSWERS = {"Quantos limões?": "São 42.", "Quem?": '{"nome": "João", "n": 1}', "Onde?": "na praça"}


@pytest.fixture(scope="module")
def taught(tmp_path_factory, tiny_recipe):
    """A model that knows ANSWERS by heart, as conversations."""
    folder = tmp_path_factory.mktemp("taught")
    rows = [chat(f"{n % 50} {asked}", answer) for n in range(50) for asked, answer in ANSWERS.items()]
    data = write_rows(folder / "chats.jsonl", rows)
    settings = sets("data.context=64", "data.pack=true", "train.valid_steps=100")
    alambique("train", tiny_recipe, "--data", data, "--steps", 100, *settings, "--out", folder / "run")
    return folder / "run"


def chat(asked, answer):
    return {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]}


def scored(model, flag, rows, tmp_path, *more):
    (result,) = alambique("eval", model, flag, write_rows(tmp_path / "e.jsonl", rows), *more, "--json").json["results"]
    return result


def test_batched_replies_are_those_of_transformers_one_at_a_time(trained):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(trained / "model"), resolve(str(trained))
    prompts = [found.vocabulary.encode(text)[: 3 + 8 * n] for n, text in enumerate(documents(8, 5, sentences=9))]
    for prompt, reply in zip(prompts, greedy_replies(LoadedModel(found), prompts, 12), strict=True):
        alone = model.generate(torch.tensor([prompt]), max_new_tokens=min(12, 65 - len(prompt)), do_sample=False)
        assert reply.text == found.vocabulary.decode(alone[0, len(prompt) :].tolist())


@pytest.mark.parametrize("family", PLAIN_HEADS)
def test_prompts_that_start_alike_get_the_replies_that_they_would_alone(family, trained, tmp_path):
    vocabulary = resolve(str(trained)).vocabulary
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 64, "vocab_size": vocabulary.size, "max_position_embeddings": 128}
    sizes |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), vocabulary.end)
    window = {"sliding_window": 16} if family == "mistral" else {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, **window, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    vocabulary.save(tmp_path)
    start, *rests = (torch.randint(5, vocabulary.size, (length,)).tolist() for length in (30, 0, 1, 9, 20))
    prompts = [start + rest for rest in rests]
    for prompt, reply in zip(prompts, greedy_replies(LoadedModel(resolve(str(tmp_path))), prompts, 8), strict=True):
        ids = torch.tensor([prompt])
        alone = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, do_sample=False)[0].tolist()
        assert reply.text == vocabulary.decode(alone)[len(vocabulary.decode(prompt)) :]


def test_a_gguf_file_generates_in_llama_cpp_what_transformers_does(trained, llama_cpp, tmp_path):
    api.release(trained, version="0.1.0", out=tmp_path / "release", format="gguf", quant="f16")
    (file,), vocabulary = (tmp_path / "release").glob("*.gguf"), resolve(str(trained)).vocabulary
    prompt, model = "A menina encontrou", transformers.AutoModelForCausalLM.from_pretrained(trained / "model")
    ids = torch.tensor([vocabulary.encode(prompt)])
    expected = vocabulary.decode(model.generate(ids, max_new_tokens=8, do_sample=False)[0].tolist())
    assert alambique("generate", file, prompt, "--max-tokens", 8, "--temperature", 0).out.strip() == expected.strip()
    loaded = api.load(file)
    first, again, other = (loaded.generate([prompt], temperature=2, max_tokens=30, seed=seed) for seed in (1, 1, 2**40))
    assert first == again != other
    with pytest.raises(InputError, match="can only `generate` or `predict`"):
        loaded.answer([prompt])
    assert "empty prompt" in refused("generate", file, "")
    assert "no such file" in refused("generate", tmp_path / "other.gguf", prompt)


def test_the_last_word_must_be_the_whole_word(trained, tmp_path):
    start = [f"{subject} vendeu um pão em São" for subject in SUBJECTS]
    assert scored(trained, "--last-word", [f"{text} Paulo.”" for text in start], tmp_path)["accuracy"] == 1
    calame = [{"sentence": text, "last_word": word} for text in start for word in ("Paulo", "Pau", "paulo", "Paulos")]
    result = scored(trained, "--last-word", [*calame, {"sentence": "pão " * 99, "last_word": "x"}], tmp_path)
    assert (result["accuracy"], result["n"], result["skipped"]) == (0.25, 32, {"too long": 1})
    assert "line 1" in refused("eval", trained, "--last-word", write_rows(tmp_path / "w.jsonl", ["Só."]))


@pytest.mark.parametrize(
    ("reply", "ending", "right"),
    [
        (" casa, e", " casa", True),
        (" casamento", " casa", False),
        ("casa ", " casa", False),
        (" chamá-lo.", " chamá", False),
        (" d'água", " d'água", True),
        ("", " casa", False),
    ],
)
def test_words_end_where_readers_end_them(reply, ending, right):
    assert wrote(reply, ending) is right


def test_answers_match_as_text_as_numbers_and_as_json(taught, tmp_path):
    def accuracy(asked, answers, match):
        result = scored(taught, "--answers", [{"question": f"7 {asked}", "answer": a} for a in answers], tmp_path)
        assert (result["match"], result["chance"], result["remarks"]) == (match, 0, {})
        return result["accuracy"]

    assert accuracy("Onde?", ["na praça", "na pra"], "exact") == 0.5
    assert accuracy("Quantos limões?", ["6 * 7 = 42\n#### 42", 42, "42 + 1\n#### 43", "4"], "number") == 0.5
    assert accuracy("Quem?", [{"n": 1, "nome": "João"}, '{"nome":"João","n":true}'], "json") == 0.5
    assert scored(taught, "--answers", [chat("7 Onde?", "na praça")], tmp_path)["accuracy"] == 1
    file = write_rows(tmp_path / "n.jsonl", [{"question": "Onde?", "answer": "aqui"}])
    assert "line 1: its answer holds no number" in refused("eval", taught, "--answers", file, "--match", "number")


def test_a_base_models_reply_ends_at_a_blank_line_and_a_passage_is_shown(trained, tmp_path, monkeypatch):
    def rambling(loaded, prompts, *_):
        seen.extend(map(loaded.model.vocabulary.decode, prompts))
        return [replies.Reply("São 18.\n\nE 7 maçãs?", ended=True)] * len(prompts)

    seen = []
    monkeypatch.setattr(replies, "greedy_replies", rambling)
    rows = [{"context": "Há 18.", "question": "Quantos?", "answer": "Conte.\n\n#### 18"}]
    assert scored(trained, "--answers", rows, tmp_path)["accuracy"] == 1
    assert seen == ["Há 18.\n\nQuantos?\n\n"]
    half = tmp_path / "half.jsonl"
    half.write_text('{"question": "Quem?", "answer": {"a": "\\ud83d"}}')
    assert "line 1" in refused("eval", trained, "--answers", half)


def test_a_reply_ends_with_its_turn_though_the_models_files_do_not_say_so(taught, tmp_path):
    shutil.copytree(taught / "model", tmp_path / "model")
    (tmp_path / "model" / "generation_config.json").write_text('{"eos_token_id": 0}')
    assert scored(tmp_path / "model", "--answers", [chat("7 Onde?", "na praça")], tmp_path)["accuracy"] == 1


def test_a_collapsed_reply_is_in_no_language(trained, tmp_path, monkeypatch):
    written = [replies.Reply(text, ended=True) for text in ("aaaaaaaa", "", "42.", "Não sei dizer onde ele está.")]
    monkeypatch.setattr(replies, "greedy_replies", lambda *_: written)
    result = scored(trained, "--reply-language", ["Onde?"] * 4, tmp_path, "--language", "pt")
    assert result["languages"] == {"none": 3, "pt": 1}


def test_reply_language_is_that_of_the_reply(taught, tmp_path):
    rows = [{"prompt": "7 Onde?", "language": language} for language in ("pt-BR", "Português", "en")]
    result = scored(
        taught, "--reply-language", [*rows, chat("8 Onde?", "In the square.")], tmp_path, "--language", "pt"
    )
    assert (result["accuracy"], result["languages"]) == (0.75, {"pt": 4})
    assert "no language is expected" in refused("eval", taught, "--reply-language", tmp_path / "e.jsonl")
    assert "unknown language 'xx'" in refused(
        "eval", taught, "--reply-language", tmp_path / "e.jsonl", "--language", "xx"
    )


@given(st.decimals(-(10**9), 10**9, places=2))
def test_a_final_number_is_read_in_both_conventions(number):
    english = f"{number:,}"
    for written in (english, english.translate(str.maketrans(",.", ".,")), str(number)):
        assert final_number(f"De 3 a 5 dias dá R$ {written}.") == {number}
        assert final_number(f"#### {written}\nPergunta 2") == {number}


def test_numbers_that_only_look_signed_or_grouped():
    assert final_number("páginas 10-12") == {12}
    assert final_number("1,500") == {1500, Decimal("1.5")}
    assert final_number("0.500") == {Decimal("0.5")}
    assert (
        final_number("1\u00a0500,5") == final_number("1.5005E+03") == final_number("１５００.５") == {Decimal("1500.5")}
    )
    assert final_number("nada") == set()
    assert likeliest_match(["42", "na praça"]) == likeliest_match(["[nota]"]) == "exact"


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@given(values, values)
def test_json_matches_by_value_whatever_its_layout(one, other):
    reply = f"Aqui está:\n```json\n{json.dumps([one], indent=2, sort_keys=True, ensure_ascii=False)}\n```"
    assert MATCHES["json"](reply, json.dumps([one]))
    same = json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)
    assert MATCHES["json"](reply, json.dumps([other])) is same
    assert not MATCHES["json"]("[" * 100_000, json.dumps([one]))
