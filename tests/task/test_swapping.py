"""A task's tokenizer, the swapping of its values, and the shape of its answers."""

import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alambique.cli.demo_task import CITIES, FIRST_NAMES, SURNAMES, orders
from alambique.task.fields import leaves
from alambique.task.spec import AnswerShape
from alambique.task.swapping import Swapper
from alambique.task.tokenizer import train_task_tokenizer
from tests.commands import alambique, sets, weights_of
from tests.corpora import write_rows

PAIRS = [(row["prompt"], row["completion"]) for row in orders(300)]
TOKENIZER, SWAPPER = train_task_tokenizer(PAIRS, 600), Swapper(PAIRS, 1.0)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3)
)
OBJECTS = st.dictionaries(st.text(max_size=2), VALUES, max_size=3)


def tokens(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


@given(st.text())
def test_any_text_comes_back_from_its_tokens(text):
    assert TOKENIZER.decode(tokens(text), skip_special_tokens=False) == text


def test_an_unseen_value_has_the_same_tokens_in_prompt_and_answer():
    for row in orders(50, unseen=True):
        for key in ("cliente", "produto"):
            value = "".join(map(chr, tokens(json.loads(row["completion"])[key])))
            assert all(value in "".join(map(chr, tokens(text))) for text in row.values())
    assert len(tokens('", "produto": "')) == 1 and TOKENIZER.get_vocab_size() <= 600


@given(st.integers(0, len(PAIRS) - 1), st.integers())
def test_a_swap_changes_prompt_and_answer_alike_and_nothing_else(index, seed):
    def blanked(prompt, answer):
        values = json.loads(answer)
        for key in sorted(("cliente", "produto", "cidade"), key=lambda key: -len(values[key] or "")):
            if value := values.pop(key):
                assert value in prompt
                prompt = prompt.replace(value, key, 1)
        return prompt, values

    varied = SWAPPER.vary(index, random.Random(seed))
    assert varied != PAIRS[index] and blanked(*varied) == blanked(*PAIRS[index])


def test_a_swapped_value_with_quotes_stays_valid_json():
    names = ['Zé "do Pão"', "Ana\\Maria", "Inês"]
    swapper = Swapper([(f"Sou {name}.", json.dumps({"nome": name}, ensure_ascii=False)) for name in names], 1.0)
    for seed in range(30):
        prompt, answer = swapper.vary(seed % 3, random.Random(seed))
        assert prompt == f"Sou {json.loads(answer)['nome']}."


NAMES = [f"{first} {last}" for first in FIRST_NAMES for last in SURNAMES]
STATES = {city: "ABCDE"[place % 5] * 2 for place, city in enumerate(CITIES)}
# Each gives the fields that follow from a name and two cities.
DERIVED = {
    "a login": lambda name, *_: {"login": name.lower().replace(" ", ".")},
    "an initial": lambda name, *_: {"initial": name[0]},
    "a length": lambda name, *_: {"letters": len(name)},
    "a nested address": lambda name, *_: {"account": {"mail": f"{name.split()[-1]}{name[0]}@x.br"}},
    "a parallel list": lambda name, *_: {"parts": name.upper().split()},
    "a category": lambda _, start, end: {"state": STATES[start]},
    "a key's presence": lambda _, start, end: {"south": True} if STATES[start] < "C" else {},
    "a flag of two values": lambda _, start, end: {"local": (STATES[start] < "C") == (STATES[end] < "C")},
}


def trip(name, start, end, derive):
    answer = {"name": name, "from": start, "to": end} | derive(name, start, end)
    return f"Sou {name}; vou de {start}; para {end}", json.dumps(answer, ensure_ascii=False)


@pytest.mark.parametrize("names", [12, 1000])
@pytest.mark.parametrize("kind", DERIVED)
def test_a_field_that_follows_from_a_value_stays_right(kind, names):
    draw, derive = random.Random(0), DERIVED[kind]
    pool = draw.choices(NAMES, k=names)
    swapper = Swapper([trip(draw.choice(pool), *draw.sample(CITIES, 2), derive) for _ in range(400)], 1.0)
    for index in range(400):
        prompt, answer = swapper.vary(index, draw)
        assert (prompt, answer) == trip(*re.fullmatch("Sou (.+); vou de (.+); para (.+)", prompt).groups(), derive)


def test_a_city_that_decides_a_state_is_still_swapped_within_it():
    draw = random.Random(0)
    pairs = [(f"Moro em {c}.", json.dumps({"city": c, "state": STATES[c]})) for c in draw.choices(CITIES, k=300)]
    swapper = Swapper(pairs, 1.0)
    assert sum(swapper.vary(index, draw) != pair for index, pair in enumerate(pairs)) > 200


def test_a_login_inside_a_list_is_not_taken_for_a_type():
    draw = random.Random(0)
    names = draw.choices(draw.sample(NAMES, 10), k=200)
    swapper = Swapper([(f"Sou {n}.", json.dumps([{"name": n, "login": n.lower()}])) for n in names], 1.0)
    items = [json.loads(swapper.vary(index, draw)[1])[0] for index in range(200)]
    assert all(item["login"] == item["name"].lower() for item in items)


@pytest.mark.parametrize(
    ("rows", "prompt", "answer"),
    [
        (60, "Sou Zuleica Wanderley, {}", {"cliente": "Zuleica Wanderley"}),
        (60, "sou zuleica wanderley, {}", {"cliente": "zuleica wanderley"}),
        (60, "{} Att, Zuleica Wanderley", {"acao": "comprar"}),
        (60, "{}", {"gerente": "Zuleica Wanderley"}),
        (5, "{} Escreva para zuleica.wanderley@x.br", {"gerente": "Zuleica"}),
        (5, "{}", {"zuleica wanderley": 1}),
    ],
)
def test_the_tokenizer_does_not_hold_a_name(rows, prompt, answer):
    named = [(prompt.format(text), json.dumps(answer)) for text, _ in PAIRS[:rows]]
    shipped = train_task_tokenizer(PAIRS + named, 2048).to_str().lower()
    assert not re.search("zule|leica|wand|erley", shipped) and "preciso" in shipped


def test_a_field_of_a_few_nouns_keeps_whole_tokens_unless_names_are_in_lower_case_too():
    pairs = [(f"{n} {name} quer bicicleta", json.dumps({"a": name, "b": "bicicleta"})) for n, name in enumerate(NAMES)]
    assert "bicicleta" in train_task_tokenizer(pairs, 2048).get_vocab()
    assert "bicicleta" not in train_task_tokenizer([(a.lower(), b.lower()) for a, b in pairs], 2048).get_vocab()


@given(OBJECTS, st.sampled_from([None, 2]), st.booleans())
def test_leaves_are_the_values_that_json_reads_at_their_places(value, indent, escaped):
    def flat(value):
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
        return [value] if inner is None else [leaf for each in inner for leaf in flat(each)]

    text = json.dumps(value, indent=indent, ensure_ascii=escaped)
    spans = [text[leaf.start : leaf.stop] for leaf in leaves(text)]
    assert [leaf.value for leaf in leaves(text)] == flat(value)
    assert spans == [
        json.dumps(v, ensure_ascii=escaped)[slice(1, -1) if isinstance(v, str) else slice(None)] for v in flat(value)
    ]


@given(st.lists(OBJECTS, min_size=1, max_size=4))
def test_every_example_fits_the_shape_that_was_drawn_from_it(values):
    shape = AnswerShape.of([json.dumps(value) for value in values])
    assert [json.loads(shape.read(json.dumps(value, indent=1))) for value in values] == values


def test_the_schema_lists_categories_and_leaves_copied_values_open():
    fields = AnswerShape.of([answer for _, answer in PAIRS], prompts=[prompt for prompt, _ in PAIRS]).schema[
        "properties"
    ]
    assert fields["acao"]["enum"] == ["cancelar", "comprar", "devolver"] and fields["quantidade"] == {"type": "integer"}
    assert fields["produto"] == {"type": "string"} and {"type": "string"} in fields["cidade"]["anyOf"]


@pytest.mark.parametrize(
    ("answers", "kind"), [(["sim", "não"] * 10, "label"), (["{}", "[1]"], "json"), (["Bom dia.", "Até logo."], "text")]
)
def test_the_kind_of_answer(answers, kind):
    assert AnswerShape.of(answers).kind == kind


def test_a_run_with_swapped_rows_resumes_to_the_same_bits(tmp_path):
    data = write_rows(tmp_path / "pedidos.jsonl", orders(40))
    shape = sets("model.hidden=32", "model.layers=1", "model.ffn=32", "train.batch=2", "tokenizer.vocab_size=400")
    command = "train", "task-student", "--data", data, "--steps", 8, *shape
    alambique(*command, "--out", tmp_path / "whole")
    alambique(*command, "--out", tmp_path / "paused", "--pause-after", 1e-6, expect=75)
    alambique(*command, "--out", tmp_path / "paused")
    alambique(*command, "--out", tmp_path / "plain", "--set", "data.swap=0")
    assert weights_of(tmp_path / "whole") == weights_of(tmp_path / "paused") != weights_of(tmp_path / "plain")


def test_a_lower_case_word_of_many_different_values_stays_whole():
    named = [(f"{name} quer {n} minutos", json.dumps({"a": name, "b": f"{n} minutos"})) for n, name in enumerate(NAMES)]
    assert "minutos" in train_task_tokenizer(named, 2048).get_vocab()


def test_a_name_in_many_different_values_is_not_held_where_all_is_in_lower_case():
    titles = [f"visita {n} de zuleica wanderley" for n in range(60)]
    pairs = [(f"marque a {title}", json.dumps({"titulo": title})) for title in titles]
    shipped = train_task_tokenizer(pairs, 2048).to_str()
    assert not re.search("zule|leica|wand|erley", shipped) and "marque" in shipped
