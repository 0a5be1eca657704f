import re
import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from alambique.models.generation import TextGenerator
from alambique.models.resolve import resolve
from alambique.models.sampling import Sampling
from alambique.serve.conversation import Conversation
from alambique.serve.terminal import printable
from tests.commands import alambique, refused

GREEDY = Sampling(16, 0, 1, 1, None)


@pytest.fixture
def conversation(tuned):
    return Conversation(resolve(str(tuned)), GREEDY, None)


def test_each_piped_line_gets_a_reply_and_stdout_holds_nothing_else(chat, tuned):
    assert chat(tuned, "João\n\nA avó\n/exit\nJoão\n").out == "um pão\no café 🍵\n"


def test_windows_text_and_decomposed_accents_are_read_as_meant(chat, tuned):
    piped = "\ufeff" + unicodedata.normalize("NFD", "João\r\nA avó\r\n")
    assert chat(tuned, piped).out == "um pão\no café 🍵\n"
    assert "line 2: the message is not valid UTF-8" in chat(tuned, b"A menina\nJo\xe3o\n", expect=2).err


def test_later_turns_equal_transformers_reading_the_whole_conversation_afresh(tuned):
    conversation, folder = Conversation(resolve(str(tuned)), Sampling(4, 0, 1, 1, None), "A"), tuned / "model"
    for message in ("João", "o café"):  # nothing that it was taught, so the reply hangs on every token
        conversation.answer(message, lambda piece: None)
    *asked, (_, reply) = conversation.turns
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    messages = [{"role": role, "content": text} for role, text in asked]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    output = model.generate(inputs, max_new_tokens=4, do_sample=False)[0, inputs.shape[1] :]
    assert reply == tokenizer.decode(output, skip_special_tokens=True).rstrip("\ufffd").strip() and len(asked) == 4


def test_a_prompt_that_extends_the_last_reads_only_what_is_new(trained):
    model = resolve(str(trained))
    writer, read = TextGenerator(model), []
    writer._model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].shape[1]))
    first, more = model.vocabulary.encode("A menina vendeu"), model.vocabulary.encode(" O médico")
    longer = first + writer.write(first, Sampling(3, 0, 1, 1, None)) + more
    read.clear()
    sampling = Sampling(16, 1, 1, 1, 5)
    assert writer.write(longer, sampling) == TextGenerator(model).write(longer, sampling) and read[0] == len(more) + 1


def test_a_reply_streams_in_whole_characters(conversation, tuned):
    pieces = []
    conversation.answer("A avó", pieces.append)
    assert len(resolve(str(tuned)).vocabulary.encode("🍵")) == 4
    assert len(pieces) > 1 and "".join(pieces) == "o café 🍵" and conversation.shortened is None


def test_ctrl_c_ends_the_reply_and_keeps_the_conversation(conversation):
    def interrupt(_):
        raise KeyboardInterrupt

    conversation.answer("João", interrupt)
    assert conversation.shortened == "interrupted" and "um pão".startswith(conversation.turns[1][1])
    conversation.answer("A menina", lambda piece: None)
    assert [role for role, _ in conversation.turns] == ["user", "assistant"] * 2 and conversation.shortened is None


def test_the_model_cannot_drive_the_terminal(chat, tuned):
    assert chat(tuned, "O médico").out == "a[2J\n"


@given(st.text(st.characters(max_codepoint=0x2100)))
def test_printing_drops_control_characters_and_no_letter(text):
    shown = printable(text)
    assert all(unicodedata.category(letter) != "Cc" or letter in "\t\n" for letter in shown)
    assert list(filter(str.isprintable, shown)) == list(filter(str.isprintable, text))


def test_the_oldest_turns_go_when_the_context_fills_and_reset_drops_them_all(chat, tuned):
    outcome = chat(tuned, "João\nA menina\n" * 3)
    assert outcome.out == "um pão\na canção\n" * 3 and "forgets the oldest" in outcome.err
    assert "forgets" not in chat(tuned, "João\n/reset\nA menina\n/reset\n" * 3).err


def test_a_message_that_cannot_fit_costs_a_typist_nothing_and_stops_a_pipe(chat, tuned):
    lines = "João\n" + "x" * 100 + "\nA menina\n"
    typed = chat(tuned, lines, typed=True)
    assert typed.out == "um pão\na canção\n" and "the context is 64" in typed.err and ">>> " in typed.err
    piped = chat(tuned, lines, expect=2)
    assert piped.out == "um pão\n" and "stdin, line 2: the message takes" in piped.err
    assert "--system takes" in chat(tuned, "João", "--system", "x" * 100, expect=2).err


def test_a_cut_reply_says_so_and_a_seed_repeats(chat, tuned):
    assert "cut short by --max-tokens" in chat(tuned, "João", "--max-tokens", 1).err
    first, again, other = (chat(tuned, "João\nJoão", "--temperature", 5, "--seed", seed).out for seed in (1, 1, 9))
    assert first == again != other


def test_a_model_without_a_template_is_told_what_to_do(chat, trained):
    said = chat(trained, "Oi", expect=2).err
    assert "no chat template" in said and "alambique generate" in said and f"--base {trained}" in said
    assert "alambique serve" in refused("chat", "a.gguf")


def test_a_report_samples_a_chat_model_through_its_template(tmp_path, tuned):
    alambique("report", tuned, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    pairs = re.findall(r"<mark>([^<]*)</mark></p>\s*<small>Expected: ([^<]*)", page)
    assert len(pairs) == 3 and all(written == expected for written, expected in pairs)
