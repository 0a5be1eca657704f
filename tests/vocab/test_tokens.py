"""The adapted tokenizer: what is chosen, and that every program reads it alike."""

import json
import random
import unicodedata
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from alambique.data.files.finding import find_files
from alambique.data.rows.corpus import Corpus
from alambique.data.rows.documents import to_document
from alambique.data.rows.readers import Reading
from alambique.data.tokens.chat import AnswerEncoder
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.release.gguf import write_model
from alambique.vocab.overlaps import Overlaps
from alambique.vocab.sample import draw
from tests import llama_cpp as llama
from tests.corpora import write_rows
from tests.release.gguf_models import AWKWARD
from tests.vocab.tasks import adapt, macros_of, make_base, orders, tokenizer_of


def collisions(macros):
    """Each way in which one macro's end can be another's beginning."""
    sizes = range(1, max(map(len, macros)))
    return [a + b[size:] for a in macros for b in macros for size in sizes if size < len(b) and a.endswith(b[:size])]


def assert_llama_cpp_agrees(llama_cpp, folder, macros, gguf):
    write_model(folder, gguf, name="m", quant="f16")
    rng = random.Random(0)
    shreds = [macro[rng.randrange(len(macro)) :] + macro for macro in rng.choices(macros, k=200)]
    rows = [row["prompt"] + row["completion"] for row in orders(40, seed=1)]
    text = "\n".join([AWKWARD, unicodedata.normalize("NFD", AWKWARD), *rows, *collisions(macros), "".join(shreds)])
    ids = AutoTokenizer.from_pretrained(folder).encode(text)
    assert llama.tokenize(llama_cpp, gguf, text) == ids == tokenizer_of(folder).encode(text).ids


def test_answers_shrink_by_what_was_printed(adapted, base, task):
    _, held_out, _ = draw(Corpus("corpus", find_files(str(task)), Reading()))
    rows, printed = [document.to_row() for document in held_out], adapted.result["tokens"]
    for folder, when in ((base, "before"), (adapted.folder, "after")):
        for field, end in (("prompt", 0), ("completion", 1)):
            mean = sum(len(tokenizer_of(folder).encode(row[field]).ids) + end for row in rows) / len(rows)
            assert printed[field][when] == pytest.approx(mean, abs=0.5 if when == "after" else 1e-9)
    assert printed["completion"]["after"] < printed["completion"]["before"] / 3
    before, after = (printed["prompt"][when] + 7.4 * printed["completion"][when] for when in ("before", "after"))
    assert adapted.result["token_saving"] == pytest.approx(1 - after / before)
    assert adapted.result["token_saving"] < adapted.result["predicted_saving"] < 1
    assert adapted.result["vocab_size"] == tokenizer_of(adapted.folder).get_vocab_size() == 520
    assert adapted.result["merges"] > 0


def test_any_text_comes_back_exactly(adapted):
    tokenizer, macros = AutoTokenizer.from_pretrained(adapted.folder), macros_of(adapted.result)
    assert any(not macro.isascii() for macro in macros)

    @given(
        st.lists(st.text(st.characters(codec="utf-8")) | st.sampled_from([*macros, " ,", "a\u0303", "Ġ"])).map("".join)
    )
    def check(text):
        assert tokenizer.decode(tokenizer.encode(text)) == text

    check()
    assert [tokenizer.decode(tokenizer.encode(macro)) for macro in macros] == macros


def test_llama_cpp_gives_the_same_ids(adapted, llama_cpp, tmp_path):
    assert_llama_cpp_agrees(llama_cpp, adapted.folder, macros_of(adapted.result), tmp_path / "m.gguf")


def test_accents_without_a_space_stay_out_of_macros(llama_cpp, tmp_path):
    """With Llama 3's splitting, whose tokenizer looks whole words up."""
    rows = [row | {"completion": row["completion"].replace(": ", ":").replace(", ", ",")} for row in orders(100)]
    base, out = make_base(tmp_path / "base", "llama", "llama-bpe"), tmp_path / "out"
    result = adapt(base, write_rows(tmp_path / "rows.jsonl", rows), out)
    tokenizer = tokenizer_of(out)
    assert [tokenizer.decode(tokenizer.encode(row["completion"]).ids) for row in rows] == [
        r["completion"] for r in rows
    ]
    assert "operação" in [token["text"].strip('"{') for token in result["new_tokens"] if token["kind"] == "merge"]
    assert_llama_cpp_agrees(llama_cpp, out, macros_of(result), tmp_path / "m.gguf")


@settings(max_examples=300)
@given(
    st.lists(st.text("abç", min_size=2, max_size=5), unique=True),
    st.lists(st.integers(0, 99), max_size=8),
    st.randoms(),
)
def test_admitted_tokens_match_alike_leftmost_or_longest_first(candidates, picks, rng):
    overlaps, tokens = Overlaps([]), []
    for token in candidates:
        if overlaps.admits(token):
            overlaps.add(token)
            tokens.append(token)
    text = "".join(candidates[pick % len(candidates)][pick % 2 :] for pick in picks if candidates)
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens])
    encoding = tokenizer.encode(text)
    rng.shuffle(tokens)  # ties fall either way
    longest_first = text
    for token in sorted(tokens, key=lambda token: -len(token.encode())):
        longest_first = longest_first.replace(token, "[" + "_" * (len(token) - 2) + "]")
    found = {start for (start, _), token in zip(encoding.offsets, encoding.ids, strict=True) if token}
    assert found == {place for place, letter in enumerate(longest_first) if letter == "["}


def test_each_macro_is_used_by_several_rows_and_none_by_one(base, tmp_path):
    secret = " a senha de Joana é tamanduá azul"
    rows = [*orders(60), *({"prompt": f"Senha {n}?", "completion": secret * 50} for n in range(3))]
    result = adapt(base, write_rows(tmp_path / "rows.jsonl", rows + rows[-3:] * 9), tmp_path / "out", "--min-rows", 4)
    assert not [token for token in result["new_tokens"] if "tamandu" in token["text"] or "Joana" in token["text"]]
    tokenizer = tokenizer_of(tmp_path / "out")
    users = Counter(token for row in rows for token in {i for text in row.values() for i in tokenizer.encode(text).ids})
    assert min(users[tokenizer.token_to_id(macro)] for macro in macros_of(result)) >= 4


def test_no_macro_holds_part_of_a_copied_value(adapted):
    tokenizer, macros = tokenizer_of(adapted.folder), set(macros_of(adapted.result))
    for row in orders(50, seed=2):
        name = json.loads(row["completion"])["campos"][1]["valor"]
        for text in row.values():
            encoding, start = tokenizer.encode(text), text.index(name)
            assert not macros & {encoding.tokens[encoding.char_to_token(start + n)] for n in range(len(name))}


def test_the_price_decides_which_field_gets_the_only_macro(base, tmp_path):
    asked, answered = "Leia com muita atenção o pedido que segue abaixo", "tudo certo por aqui"
    rows = [{"prompt": f"{asked}:{n}", "completion": f"{n + 100}:{answered}"} for n in range(40)]
    data, flags = write_rows(tmp_path / "rows.jsonl", rows), ("--macros", 1, "--merges", 0)
    assert macros_of(adapt(base, data, tmp_path / "dear", *flags)) == [f":{answered}"]
    assert macros_of(adapt(base, data, tmp_path / "cheap", *flags, "--decode-cost", 1)) == [f"{asked}:"]


def test_the_price_decides_which_word_gets_the_only_merge(base, tmp_path):
    rows = [{"prompt": f"{n}\nqk\nqk\nqk", "completion": f"{n + 100}\nzj"} for n in range(40)]
    data, flags = write_rows(tmp_path / "rows.jsonl", rows), ("--macros", 0, "--merges", 1)
    for by, word in (("cost", "zj"), ("frequency", "qk")):
        assert [token["text"] for token in adapt(base, data, tmp_path / by, *flags, "--by", by)["new_tokens"]] == [word]


def test_cost_beats_frequency_on_a_small_budget(base, task, tmp_path):
    flags = "--macros", 4, "--merges", 4
    cost, frequency = (adapt(base, task, tmp_path / by, *flags, "--by", by) for by in ("cost", "frequency"))
    assert cost["macros"] == frequency["macros"] == cost["merges"] == 4
    assert cost["token_saving"] > frequency["token_saving"] + 0.05


def test_a_chat_prompt_keeps_its_ids_when_the_answer_follows(base, tmp_path):
    def turns(row):
        texts = "Anote o pedido.", row["prompt"], "Certo, anotado.\nCerto, anotado.\n" + row["completion"]
        return [
            {"role": role, "content": text} for role, text in zip(("system", "user", "assistant"), texts, strict=True)
        ]

    data = write_rows(tmp_path / "chats.jsonl", [{"messages": turns(row)} for row in orders(80)])
    assert adapt(base, data, tmp_path / "out")["token_saving"] > 0.5
    messages = turns(orders(1, seed=3)[0])
    ids, learn = AnswerEncoder(Vocabulary.load(tmp_path / "out")).encode(to_document({"messages": messages}, None))
    asked = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        messages[:2], add_generation_prompt=True
    )
    assert ids[: learn.index(True)] == asked["input_ids"]


def test_smollm2_gains_its_missing_bytes(smollm2, task, llama_cpp, tmp_path):
    """Its real tokenizer, on a tiny model."""
    base, out = make_base(tmp_path / "base", "llama", vocab_size=49152, eos_token_id=2), tmp_path / "out"
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (base / name).write_bytes((smollm2 / name).read_bytes())
    result = adapt(base, task, out, "--vocab-size", 2000)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert result["added_bytes"] == 21 and tokenizer.vocab.keys() >= set(pre_tokenizers.ByteLevel.alphabet())
    text = "".join(map(chr, [*range(1, 256), 0x40000, 0x80000]))
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert_llama_cpp_agrees(llama_cpp, out, macros_of(result), tmp_path / "m.gguf")
