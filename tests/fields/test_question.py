"""Passages with a question, the labels' names as rows, and values that are made up where all repeat."""

import json
import random
import runpy

import pytest

from alambique import api
from alambique.cli.demo_task import CITIES, FIRST_NAMES, PRODUCTS, orders
from alambique.fields.locating import Text
from alambique.fields.more_rows import name_rows
from alambique.fields.planning import learn_plan
from alambique.fields.questions import with_question
from alambique.models.resolve import resolve
from alambique.models.students import stored_plan
from alambique.runtime.question import find_question
from tests.fields.test_student import right_share

ASKED_LAST, ASKED_FIRST = "{facts}\n\n{question}", "Pergunta: {question}\nTexto: {facts}\nResposta:"


def passages(count, form=ASKED_LAST, facts=5, names=FIRST_NAMES[:25]):
    """Return model-written rows. Every fact has the same form, so only the question says which one is wanted."""
    draw, rows = random.Random(count), []
    for _ in range(count):
        told = list(zip(*(draw.sample(each, facts) for each in (names, PRODUCTS, CITIES)), strict=True))
        name, product, city = draw.choice(told)
        text = " ".join("{} comprou {} em {}.".format(*fact) for fact in told)
        question = f"Onde {name} comprou {product}?"
        rows.append({"prompt": form.format(facts=text, question=question), "completion": json.dumps({"onde": city})})
    return rows


def side_of(rows):
    read = [(Text(row["prompt"]), json.loads(row["completion"])) for row in rows]
    return with_question(learn_plan(read, "json"), read).question


@pytest.mark.parametrize(
    ("text", "side", "question"),
    [
        ("Um. Dois.\n\nQual é o art. 5?\n", "last", "Qual é o art. 5?"),
        ("Um texto. Outro. Quem veio?", "last", "Quem veio?"),
        ("Um texto.\nCampo: data\nResposta:", "last", "Campo: data"),
        ("Responda.\r\nQuem veio?\r\nUm.\r\nDois?", "first", "Quem veio?"),
        (" \n", "first", ""),
        pytest.param("Um.\n" + " " * 199_000 + "\nQuem?", "last", "Quem?", id="a long blank line"),
    ],
)
def test_the_question_is_found(text, side, question):
    assert text[slice(*find_question(text, side))] == question


def test_the_rows_say_whether_there_is_a_question_and_where():
    assert [side_of(passages(60, form)) for form in (ASKED_LAST, ASKED_FIRST)] == ["last", "first"]
    assert side_of(passages(60, "{facts}\nQuem comprou algo?")) == side_of(orders(300)) == ""


@pytest.mark.parametrize(
    ("recipe", "form", "more"),
    [
        ("field-linear", ASKED_FIRST, {}),
        ("field-words", ASKED_LAST, {"fields.linear_seconds": 0, "fields.width": 32, "budget.steps": 200}),
    ],
)
def test_the_question_picks_the_span_even_in_a_passage_that_is_read_in_pieces(recipe, form, more, tmp_path):
    api.train(recipe, data=passages(150, form), out=(run := tmp_path / "run"), overrides=more)
    assert stored_plan(resolve(str(run))).question
    assert right_share(run, passages(40, form, names=FIRST_NAMES[25:])) >= 0.95
    long = passages(20, form, facts=25, names=FIRST_NAMES[25:])
    assert right_share(run, long) >= 0.9
    api.release(run, version="1.0.0", out=tmp_path / "out")
    texts = [long[0]["prompt"], "", "?", "\n\n", "😀\n😀?"]
    released = runpy.run_path(str(tmp_path / "out" / "predict.py"))["load"](tmp_path / "out")
    assert [each.value for each in released.predict(texts)] == [each.value for each in api.load(run).predict(texts)]


def test_a_linear_student_copies_new_values_though_all_of_its_rows_repeat_a_few(tmp_path):
    api.train("field-linear", data=orders(1000, seed=1), out=tmp_path / "run")
    assert right_share(tmp_path / "run", orders(100, unseen=True, seed=1)) >= 0.97


def test_a_label_s_name_is_a_row_while_the_rows_are_few():
    plan = learn_plan([(Text("a"), label) for label in ("BookRestaurant", "cartão_de-crédito", "PIX", "7")], "label")
    named = {row.text.text: plan.labels[row.target.labels[0][0]] for row in name_rows(plan, 40)}
    assert named == {"book restaurant": "BookRestaurant", "cartão de crédito": "cartão_de-crédito", "pix": "PIX"}
    assert not name_rows(plan, 4000)
