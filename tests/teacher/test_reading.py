"""A reply is stored as the answer that the teacher gave, or not at all."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alambique.backends.completions import read_completion
from alambique.backends.reply import Reply
from alambique.task.prompts import Prompt
from alambique.task.spec import AnswerShape
from alambique.teacher.prompt import TeacherPrompt

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["choices", "message", "content", "text", "usage", "tool_calls"]), inner)
    ),
)
EVENT = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "kind": {"enum": ["Festa", "Aula"]},
        "place": {"$ref": "#/$defs/place"},
        "note": {"type": ["string", "null"]},
    },
    "required": ["kind"],
    "$defs": {"place": {"type": "object", "properties": {"city": {"type": "string"}}}},
}
TOOLS = [{"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {}}}}]


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        ("<think>\nTwo and five.\n</think>\n\nSeven.", "Seven."),
        ("Two and five.</think>Seven.", "Seven."),
        ("<thought>Hm.</thought>Seven.", "Seven."),
        ("[THINK]Hm.[/THINK]Seven.", "Seven."),
        ("<seed:think>Hm.</seed:think><answer>Seven.</answer>", "Seven."),
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Seven.", "Seven."),
        ("analysisWe add.assistantfinalSeven.", "Seven."),
        ("<|channel>thought\nHm.<channel|>Seven.", "Seven."),
        ("<think>Hm.</think>\n", None),
        ("<think>Two and", None),
        ("analysis of blood", "analysis of blood"),
        ("<answer>Seven.</answer>", "<answer>Seven.</answer>"),
    ],
)
def test_reasoning_is_no_part_of_an_answer(written, answer):
    assert TeacherPrompt(SimpleNamespace(chats=True), [], None).read(Reply(written, True)).answer == answer
    assert read_completion({"choices": [{"message": {"content": written}}]}, "")[0].text == (answer or "")


def test_a_mark_that_is_quoted_from_the_input_stays():
    prompt, text = Prompt((("user", "Translate: a tag </think> fecha"),)), "the tag </think> closes"
    assert TeacherPrompt(SimpleNamespace(chats=True), [], None).read(Reply(text, True), prompt).answer == text


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Seven."}]}, "Seven."),
        ({"content": "Hm.", "reasoning_content": "Hm."}, ""),
        ({"content": None, "reasoning": "Seven."}, ""),
    ],
)
def test_reasoning_beside_the_content_is_noticed_and_left_out(message, text):
    found, reasoned = read_completion({"choices": [{"message": message}]}, "")
    assert found.text == text and reasoned


@given(JSON)
def test_no_strange_body_raises(inner):
    for body in ({"choices": inner, "usage": inner}, {"choices": [inner]}, {"choices": [{"message": inner}]}):
        found, _ = read_completion(body, "")
        assert isinstance(found.text, str) and isinstance(found.prompt_tokens, int)


@pytest.mark.parametrize(
    ("labels", "said", "stored"),
    [
        (["C#", "C++", "C"], "c#", "C#"),
        (["C++", "Go"], "c#", None),
        (["O+", "O-"], "o+", "O+"),
        (["-1", "1"], "-1.", "-1"),
        (["15", "2"], "1.5", None),
        (["1.5", "15"], '{"label": 1.5}', "1.5"),
        (["true", "false"], '{"label": false}', "false"),
        (["a", "b"], '[Answer] {"label": "B"}', "b"),
        (["a", "b"], '{"label": "a"} or {"label": "b"}', None),
    ],
)
def test_a_label_is_never_stored_as_another(labels, said, stored):
    assert AnswerShape.of(labels, are_labels=True).read(said) == stored


@pytest.mark.parametrize(
    "value", [{"who": "Ana", "when": None}, {"who": "Ana"}, {"who": ["Ana", "Rui"], "when": 3, "where": "Faro"}, {}]
)
def test_a_guessed_schema_widens(value):
    shape = AnswerShape.of(['{"who": "Rui", "when": "hoje"}'] * 10)
    assert json.loads(shape.read(json.dumps(value))) == value and shape.reply_schema == {"type": "object"}


@pytest.mark.parametrize(
    "said", ['{"error": "no"}', "[]", '{"who": NaN}', '{"who": "A"}\n{"who": "B"}', '{"x": oops, "y": {"who": "A"}}']
)
def test_a_guessed_schema_still_refuses_what_is_no_answer(said):
    assert AnswerShape.of(['{"who": "Rui"}'] * 10).read(said) is None


def test_optional_keys_keep_their_place_in_the_grammar_and_their_nulls_are_removed():
    shape = AnswerShape.declared(schema=EVENT)
    assert shape.reply_schema["required"] == list(EVENT["properties"])
    said = {"note": None, "name": None, "kind": "festa", "place": {"city": None}}
    assert shape.read(json.dumps(said)) == '{"kind": "Festa", "place": {}, "note": null}'
    assert shape.read('{"name": "Ana"}') is shape.read('{"kind": null}') is shape.read('{"kind": "Jogo"}') is None


@pytest.mark.parametrize(
    ("said", "stored"),
    [
        ('[{"name": "f", "arguments": "{\\"b\\": 1, \\"a\\": 2}"}]', '{"name": "f", "arguments": {"a": 2, "b": 1}}'),
        ('<tool_call>{"name": "f"}</tool_call>' * 2, json.dumps([{"name": "f", "arguments": {}}] * 2)),
        ("Good morning!", "[]"),
        ("[]", "[]"),
        ('{"name": "g", "arguments": {}}', None),
        ('{"name": "f", "arguments": {"a": "two"}}', None),
        ('<tool_call>{"name": "f"}</tool_call><tool_call>{"name": </tool_call>', None),
        ("[f(a=2)]", None),
    ],
)
def test_tool_calls_have_one_spelling(said, stored):
    assert AnswerShape.declared(tools=TOOLS).read(said) == stored
