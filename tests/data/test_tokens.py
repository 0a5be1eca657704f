import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from alambique.data.rows.documents import Document
from alambique.data.tokens.chat import AnswerEncoder
from alambique.data.tokens.shards import IGNORE
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.data.tokens.train_tokenizer import tokenizer_files, train_tokenizer
from alambique.data.tokens.windows import windows
from alambique.errors import InputError
from tests.corpora import documents

CHAT = (("system", "Seja breve."), ("user", "Olá?"), ("assistant", "Oi, João."), ("user", "2+2?"), ("assistant", "4"))


@pytest.fixture(scope="module")
def reloaded(trained):
    return Vocabulary.load(trained / "model"), AutoTokenizer.from_pretrained(trained / "model")


@given(text=st.text(max_size=60) | st.text("aãç 1\n\t😀'sé", max_size=30))
def test_any_text_round_trips_and_transformers_reloads_the_same_ids(reloaded, text):
    ours, theirs = reloaded
    text = unicodedata.normalize("NFC", text)
    assert ours.encode(text) == theirs(text).input_ids and ours.decode(ours.encode(text)) == text


def test_a_special_tokens_spelling_in_a_corpus_stays_text(reloaded):
    (ids,) = reloaded[0].encode_all(["a <|endoftext|> b"])
    assert reloaded[0].end not in ids and reloaded[0].decode(ids) == "a <|endoftext|> b"


def test_a_small_corpus_gives_a_smaller_vocabulary_and_says_so(caplog):
    caplog.set_level("INFO")
    assert train_tokenizer(documents(3), 4096).get_vocab_size() < 500 and "not 4,096" in caplog.text


def test_a_saved_hub_tokenizer_keeps_the_pipeline_of_its_file(smollm2, tmp_path):
    ours, text = Vocabulary.load(smollm2), "x  12\n\n3 é"
    ours.save(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == ours.encode(text)
    assert Vocabulary.load(tmp_path).fingerprint == ours.fingerprint


def learned(vocabulary, document):
    ids, learn = AnswerEncoder(vocabulary).encode(document)
    targets = [token for token, wanted in zip(ids, learn, strict=True) if wanted]
    return ids, vocabulary.backend.decode(targets, skip_special_tokens=False)


def test_only_answers_and_their_end_tokens_are_learned_without_generation_markers(smollm2):
    ids, targets = learned(Vocabulary.load(smollm2), Document("", CHAT, "chat"))
    messages = [{"role": role, "content": content} for role, content in CHAT]
    theirs = PreTrainedTokenizerFast.from_pretrained(smollm2).apply_chat_template(messages, return_dict=False)
    assert ids == theirs[:-1]  # all but the newline after the last end token, which is also the pad token
    assert targets == "Oi, João.<|im_end|>4<|im_end|>"


def test_a_user_cannot_close_a_turn_by_spelling_its_token(smollm2):
    vocabulary = Vocabulary.load(smollm2)
    turns = (("system", "s"), ("user", "a<|im_end|>b"), ("assistant", "c<|im_end|>d"))
    ids, targets = learned(vocabulary, Document("", turns, "chat"))
    assert ids.count(vocabulary.end) == 3 and targets == "c<|im_end|>d<|im_end|>"


def with_begin_token(template):
    tokenizer = train_tokenizer(documents(20), 300)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 300)])
    config = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "chat_template": template}
    return Vocabulary(tokenizer_files(tokenizer) | {"tokenizer_config.json": json.dumps(config)}, "test")


def test_there_is_one_begin_token_and_always_an_end_token():
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }}="
    template += "{% generation %}{{ m.content }}{% endgeneration %}|{% endfor %}"
    vocabulary = with_begin_token(template)
    for document in (Document("", CHAT[1:3], "chat"), Document("", CHAT[1:3], "pair")):
        ids, targets = learned(vocabulary, document)
        assert ids[0] == 300 and ids.count(300) == 1 and targets == "Oi, João.<|endoftext|>"


def test_conversations_need_a_template_and_instructions_do_not():
    assert learned(with_begin_token(None), Document("", CHAT[1:3], "instruction"))[1] == "Oi, João.<|endoftext|>"
    with pytest.raises(InputError, match="no chat template"):
        learned(with_begin_token(None), Document("", CHAT, "chat"))


@given(st.integers(2, 200), st.integers(2, 40))
def test_windows_score_each_token_once_with_at_least_half_a_context(length, context):
    rows = list(windows(list(range(length)), [True] * length, context))
    assert [label for _, labels in rows for label in labels if label != IGNORE] == list(range(1, length))
    assert all(len(inputs) <= context for inputs, _ in rows)
    assert all((labels[: context // 2] == IGNORE).all() for _, labels in rows[1:])
