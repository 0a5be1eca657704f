"""Chats as they are published: each test decodes the tokens, with the learned ones between « and »."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from alambique.data.rows.documents import to_document, to_question
from alambique.data.tokens import tokenizer
from alambique.data.tokens.chat import TURNS, TURNS_WITH_TOOLS, AnswerEncoder
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.task.prompts import Prompt, encode_prompt
from tests.data.conftest import HEADED, THINKING, marked, with_template


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def learned(text):
    return re.findall("«(.*?)»", text, re.DOTALL)


def short(text):
    return re.sub(r"<\|im_start\|>(.)\w+\n", r"\1:", text).replace("<|im_end|>", ".").replace("\n", "/")


TOOL = {"type": "function", "function": {"name": "tide", "description": "Looks up tides."}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": '{"port": "Belém"}'}}
WRITTEN = '{"name": "tide", "arguments": {"port": "Belém"}}'
CALLED = [user("When?"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "06:10"}, assistant("Six")]
USE = {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Belém"}}
SHAREGPT = [("human", "When?"), ("function_call", WRITTEN), ("observation", "06:10"), ("gpt", "Six")]
TOOL_ROWS = [
    {"messages": CALLED, "tools": [TOOL]},
    {"messages": json.dumps(CALLED), "tools": json.dumps([TOOL])},
    {"conversations": [{"from": role, "value": value} for role, value in SHAREGPT], "tools": [json.dumps(TOOL)]},
    {
        "messages": [CALLED[0], assistant([USE]), user([{"type": "tool_result", "content": "06:10"}]), CALLED[3]],
        "tools": [TOOL],
    },
]
THOUGHT_ROWS = [
    {"messages": [user("2+5?"), assistant("<think>\nAdd.\n</think>\n\n7")]},
    {"messages": [user("2+5?"), assistant("7", reasoning_content="Add.")]},
    {"messages": [user("2+5?"), assistant("7", thinking="Add.")]},
    {"messages": [user("2+5?"), assistant([{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "7"}])]},
    {"question": "2+5?", "reasoning": "Add.", "answer": "7"},
]
PERU = "u:Country?./a:Peru./u:Capital?./a:«Lima.»"
PERU_TURNS = [user("Country?"), assistant("Peru"), user("Capital?")]
SHAPES = [
    ({"system": "Be curt", "instruction": "Hi", "input": "", "output": "No"}, "s:Be curt./u:Hi./a:«No.»"),
    ({"system": "Be curt", "messages": [user("Hi"), assistant("No")]}, "s:Be curt./u:Hi./a:«No.»"),
    ({"Sistema": "Be curt", "prompt": "Hi", "completion": "No"}, "s:Be curt./u:Hi./a:«No.»"),
    ({"history": [["Country?", "Peru"]], "instruction": "Capital?", "output": "Lima"}, PERU),
    ({"history": "[['Country?', 'Peru']]", "query": "Capital?", "response": "Lima"}, PERU),
    ({"prompt": PERU_TURNS, "completion": [assistant("Lima")]}, PERU),
    ({"messages": PERU_TURNS, "chosen": assistant("Lima"), "rejected": assistant("Quito")}, PERU),
    ({"chosen": [*PERU_TURNS, assistant("Lima")], "rejected": [*PERU_TURNS, assistant("Quito")]}, PERU),
    ({"messages": [user("Country?"), assistant("Peru", weight=0), user("Capital?"), assistant("Lima")]}, PERU),
    ({"prompt": "Capital?", "chosen": "Lima", "rejected": "Quito"}, "u:Capital?./a:«Lima.»"),
    ({"context": "In the shed", "question": "Where?", "answer": "Shed"}, "u:In the shed//Where?./a:«Shed.»"),
    ({"instruction": "Sum", "input": "2 5", "output": 7}, "u:Sum//2 5./a:«7.»"),
    ({"input": "Pará?", "output": {"city": "Belém", "n": None}}, 'u:Pará?./a:«{"city": "Belém", "n": null}.»'),
    (
        {"system": "A", "messages": [{"role": "system", "content": "B"}, user("Hi"), assistant("No")]},
        "s:A//B./u:Hi./a:«No.»",
    ),
    ({"prompt": "Sum 2 5", "input": "2 5", "response": "7"}, "u:Sum 2 5./a:«7.»"),
    ({"prompt": [{"type": "text", "text": "Open?"}], "response": "Yes"}, "u:Open?./a:«Yes.»"),
    ({"input": "Odd?", "output": False}, "u:Odd?./a:«false.»"),
    ({"messages": [user([{"type": "text", "text": "Open?"}]), assistant([{"text": "Yes"}])]}, "u:Open?./a:«Yes.»"),
]


@pytest.mark.parametrize(("row", "wanted"), SHAPES)
def test_a_row_is_learned_after_the_prompt_that_evaluation_gives(seen, row, wanted):
    (text,) = seen(TURNS, [row])
    assert short(text) == wanted
    encoder = AnswerEncoder(with_template(TURNS))
    asked = encode_prompt(encoder, Prompt.of(to_question(row, None)[0]))
    assert encoder.vocabulary.backend.decode(asked, False) == text.partition("«")[0]


def test_a_row_that_is_marked_as_bad_is_left_out(seen):
    marks = [("label", False), ("label", "FALSO"), ("kto_tag", False), ("weight", 0), ("label", True)]
    rows = [{"prompt": "Peru:", "completion": " Lima" if mark is True else " Quito", key: mark} for key, mark in marks]
    assert seen(TURNS, rows) == ["Peru:« Lima<|endoftext|>»"]
    with pytest.raises(InputError, match=r"may be a class or may mark an answer as bad.*--column label=label"):
        seen(TURNS, [{"prompt": "a", "completion": "b", "label": 0}])


def test_a_picture_is_refused_by_name(seen):
    with pytest.raises(InputError, match=r'line 1: .*part of type "image_url"'):
        seen(TURNS, [{"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}]), assistant("A cat")]}])


@pytest.mark.parametrize("row", THOUGHT_ROWS)
@pytest.mark.parametrize("template", [THINKING, HEADED, TURNS, TURNS_WITH_TOOLS], ids=range(4))
def test_reasoning_is_learned_however_the_row_carries_it(seen, template, row):
    end = "<|eot|>" if template == HEADED else "<|im_end|>"
    assert learned(seen(template, [row])[0]) == [f"<think>\nAdd.\n</think>\n\n7{end}"]


def test_a_template_may_drop_earlier_reasoning_and_add_an_empty_one(seen):
    (text,) = seen(THINKING, [{"messages": [*THOUGHT_ROWS[0]["messages"], user("3+3?"), assistant("6")]}])
    assert short(text) == "u:2+5?./a:«7.»/u:3+3?./a:«<think>//</think>//6.»"


@pytest.mark.parametrize("row", TOOL_ROWS)
@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        (THINKING, [f"<tool_call>{WRITTEN}</tool_call><|im_end|>", "<think>\n\n</think>\n\nSix<|im_end|>"]),
        (HEADED, ['{"name": "tide", "parameters": {"port": "Belém"}}<|eom|>', "Six<|eot|>"]),
        (TURNS, [f"<tool_call>\n{WRITTEN}\n</tool_call><|im_end|>", "Six<|im_end|>"]),
        (TURNS_WITH_TOOLS, [f"<tool_call>\n{WRITTEN}\n</tool_call><|im_end|>", "Six<|im_end|>"]),
    ],
    ids=range(4),
)
def test_a_call_is_learned_and_the_tools_and_their_reply_are_only_read(seen, template, wanted, row):
    (text,) = seen(template, [row])
    assert learned(text) == wanted and "Looks up tides." in text and "06:10" in text


def test_a_tool_may_reply_with_any_json_but_not_nest_without_end(seen):
    listing = {"role": "tool", "content": [{"type": "file", "name": "a"}]}
    assert '[{"type": "file", "name": "a"}]' in seen(HEADED, [{"messages": [*CALLED[:2], listing, CALLED[3]]}])[0]
    with pytest.raises(InputError, match="line 1: a tool or a call is nested over 100 levels"):
        seen(HEADED, [{"messages": CALLED, "tools": [{"a": json.loads("[" * 300 + "]" * 300)}]}])


@pytest.mark.parametrize(
    ("template", "drops"),
    [(TURNS.replace("['content']", ".content.split('k>')[-1]"), True), (THINKING, False)],
    ids=range(2),
)
def test_a_template_that_drops_all_reasoning_is_noticed(template, drops):
    encoder = AnswerEncoder(with_template(template))
    encoder.encode(to_document(THOUGHT_ROWS[1], None))
    assert encoder.drops_reasoning is drops


def test_parquet_gives_the_same_chats_as_json(seen, tmp_path):
    rows = [TOOL_ROWS[0], THOUGHT_ROWS[1] | {"tools": None}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert seen(HEADED, tmp_path / "a.parquet") == seen(HEADED, rows)


def test_smollm2_is_given_what_its_template_would_drop(seen, smollm2):
    call, thought = seen(Vocabulary.load(smollm2), [TOOL_ROWS[0], THOUGHT_ROWS[1]])
    assert learned(call) == [f"<tool_call>\n{WRITTEN}\n</tool_call><|im_end|>", "Six<|im_end|>"]
    assert "Looks up tides." in call and learned(thought) == ["<think>\nAdd.\n</think>\n\n7<|im_end|>"]


def test_smollm3_learns_what_transformers_marks_as_the_assistants(smollm3):
    encoder, theirs = AnswerEncoder(Vocabulary.load(smollm3)), PreTrainedTokenizerFast.from_pretrained(smollm3)
    theirs.chat_template = theirs.chat_template.replace('strftime_now("%d %B %Y")', '"01 January 2025"')
    call = assistant(f"<tool_call>\n{WRITTEN}\n</tool_call>")
    spelled_out = [CALLED[0], call, *CALLED[2:]]
    assert encoder.encode(to_document(TOOL_ROWS[0], None)) == encoder.encode(
        to_document({"messages": spelled_out, "tools": [TOOL]}, None)
    )
    for messages in (spelled_out, [*THOUGHT_ROWS[0]["messages"], user("Olá"), assistant("Oi, João.")]):
        for variables in ({"tools": [TOOL]}, {"enable_thinking": False}):
            ids, learn = encoder.encode(to_document({"messages": messages, "chat_template_kwargs": variables}, None))
            found = theirs.apply_chat_template(messages, return_assistant_tokens_mask=True, **variables)
            assert ids == found["input_ids"][: len(ids)]
            # Their mask takes in the line break after each end token too, which no model is asked to write.
            pairs = zip(found["input_ids"], found["assistant_masks"], strict=True)
            reference = theirs.decode([token for token, on in pairs if on]).replace("<|im_end|>\n", "<|im_end|>")
            assert theirs.decode([token for token, on in zip(ids, learn, strict=True) if on]) == reference


PIECES = st.sampled_from(["a", "é", " ", "\n", "<|im_end|>", "<|eot|>", "assistant", "{{ x }}", "<", "😀"])
SAID = st.lists(PIECES, min_size=1, max_size=4).map("".join).map(str.strip).filter(bool)
ENCODERS = {"<|eot|>": AnswerEncoder(with_template(HEADED)), "<|im_end|>": AnswerEncoder(with_template(THINKING))}


@given(st.lists(st.tuples(SAID, SAID, st.booleans()), min_size=1, max_size=3), st.sampled_from(sorted(ENCODERS)))
def test_exactly_the_wanted_answers_are_learned_whatever_they_say(exchanges, end):
    messages = [m for asked, said, on in exchanges for m in (user(asked), assistant(said, weight=int(on)))]
    text = marked(ENCODERS[end], to_document({"messages": messages}, None)).replace("<think>\n\n</think>\n\n", "")
    assert learned(text) == [said + end for _, said, on in exchanges if on]


def test_a_long_row_is_encoded_in_stretches_that_give_the_same_tokens(smollm2, monkeypatch):
    text = "Em 1808, a corte  chegou ao Rio.\nOutra linha! " * 20
    encoder = AnswerEncoder(Vocabulary.load(smollm2))
    document = to_document({"messages": [user(text), assistant(text)]}, None)
    whole = encoder.vocabulary.encode(text), encoder.encode(document)
    monkeypatch.setattr(tokenizer, "STRETCH_CHARS", 40)
    assert len(list(tokenizer.stretches(text))) > 10
    assert (encoder.vocabulary.encode(text), encoder.encode(document)) == whole
