import json
from collections import Counter
from itertools import groupby

import pytest

from alambique.data.files.finding import find_files
from alambique.data.rows.readers import Reading, read_file
from alambique.data.tokens.chat import AnswerEncoder
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.data.tokens.train_tokenizer import tokenizer_files, train_tokenizer

# Like Qwen3's, it splits an answer at </think>, and keeps reasoning only after the last question.
THINKING = """
{%- if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|im_end|>{% endif %}
{%- set last = namespace(question=0) %}
{%- for m in messages if m.role %}{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}
{%- for m in messages %}
    {%- set said, thought = m.content, m.reasoning_content or '' %}
    {%- if m.role == 'assistant' and not thought and '</think>' in said %}
        {%- set thought = said.split('</think>')[0].split('<think>')[-1].strip() %}
        {%- set said = said.split('</think>')[-1].lstrip() %}
    {%- endif %}
    {{- '<|im_start|>' + ('user' if m.role == 'tool' else m.role) + '\\n' }}
    {%- if m.role == 'assistant' and loop.index > last.question and (loop.last or thought) %}
        {{- '<think>\\n' + thought + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- '<tool_response>' + said + '</tool_response>' if m.role == 'tool' else said }}
    {%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
# Like Llama 3's, it trims contents, takes one call in place of a content, and ends a call with a token of its own.
HEADED = """
{%- if tools %}<|head|>system<|body|>{{ tools | tojson(indent=1) }}<|eot|>{% endif %}
{%- for m in messages %}
    {%- if 'tool_calls' in m %}
        {%- if m.tool_calls | length != 1 %}{{ raise_exception('one call at a time') }}{% endif %}
        {%- set call = m.tool_calls[0].function %}
        {{- '<|head|>assistant<|body|>{"name": "' + call.name + '", "parameters": ' + call.arguments | tojson + '}' }}
        {{- '<|eom|>' }}
    {%- else %}
        {{- '<|head|>' + ('ipython' if m.role == 'tool' else m.role) + '<|body|>' + m.content | trim + '<|eot|>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|head|>assistant<|body|>{% endif %}"""


def with_template(template):
    tokenizer = train_tokenizer([], 257)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|head|>", "<|body|>", "<|eot|>", "<|eom|>"])
    return Vocabulary(tokenizer_files(tokenizer) | ({"chat_template.jinja": template} if template else {}), "test")


def marked(encoder, document):
    """Decode a document's tokens, with « and » around those that are learned."""
    runs = groupby(zip(*encoder.encode(document), strict=True), lambda pair: pair[1])
    texts = ((encoder.vocabulary.backend.decode([token for token, _ in run], False), on) for on, run in runs)
    return "".join(f"«{text}»" if learned else text for text, learned in texts)


@pytest.fixture
def seen(tmp_path):
    """Return a function that gives rows, or a file's, as `marked` shows them under a template or a tokenizer."""

    def lay_out(template, rows, **reading):
        if isinstance(rows, list):
            (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
        (file,) = find_files(str(tmp_path / "rows.jsonl" if isinstance(rows, list) else rows))
        encoder = AnswerEncoder(template if isinstance(template, Vocabulary) else with_template(template))
        return [marked(encoder, document) for document in read_file(file, Reading(**reading), Counter())]

    return lay_out
