"""Give a tokenizer that has no chat template one: ChatML, which llama.cpp and most other software already know."""

import json

from tokenizers import AddedToken, Tokenizer

from alambique.data.vocabulary import Vocabulary

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
CHAT_TOKENS = (TURN_START, TURN_END)
TURNS = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def with_chat_template(vocabulary: Vocabulary) -> Vocabulary:
    """Old ids stay, and so does the token between documents, so raw text is read and scored as it was before."""
    if vocabulary.chat_template:
        return vocabulary
    tokenizer = Tokenizer.from_str(vocabulary.files["tokenizer.json"])
    tokenizer.add_special_tokens([AddedToken(text, special=True, normalized=False) for text in CHAT_TOKENS])
    # The old list would lack the new tokens, and tokenizer.json holds them all.
    config = {key: value for key, value in vocabulary.config.items() if key != "added_tokens_decoder"}
    begins = vocabulary.begin and vocabulary.begin == [vocabulary.special_id("bos_token")]
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(config),
        "chat_template.jinja": ("{{ bos_token }}" if begins else "") + TURNS,
    }
    return Vocabulary(vocabulary.files | files, "the tokenizer with chat tokens")
