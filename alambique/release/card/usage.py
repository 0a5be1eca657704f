"""Write the code on a language model's card, which prompts it and stops it as it was trained."""

from alambique.models.adapter_files import embedding_rows
from alambique.models.prompting import Prompting, generation_settings, listed_ends, prompting_of
from alambique.release.card.escaping import literal
from alambique.release.contents import Contents
from alambique.release.extras import SCHEMA_FILE

# A real row could make private data public. These go into shell commands too, where "!" would recall history.
OPENING, QUESTION, PROMPT = "Era uma vez", "Olá, tudo bem?", "your prompt"
ANSWER_TOKENS = 256


def usage(contents: Contents) -> list[str]:
    """Return the paragraphs of the card's section on use."""
    prompting, here = prompting_of(contents.model), "" if contents.repo else ", from this folder"
    parts = [_form_note(prompting)] if prompting.form == "pair" else []
    if "transformers" in contents.formats:
        code = _transformers_code(contents) + _generation_code(contents, prompting)
        parts += [f"With transformers{here}, after `pip install torch transformers`:", f"```python\n{code}```"]
    if "adapter" in contents.formats:
        code = _peft_code(contents, prompting) + _generation_code(contents, prompting)
        parts += [
            f"With peft{here}, after `pip install peft`. The adapter fits this revision of the base only.",
            f"```python\n{code}```",
        ]
    parts += _llama_cpp(contents, prompting)
    if prompting.form == "text" and prompting.vocabulary.chat_template and not contents.adapter_only:
        served = f", or start `llama-server -m {contents.gguf_files[0].name}`" if contents.gguf_files else ""
        parts.append(f"It has a chat template. To converse, build the input with `apply_chat_template`{served}.")
    return parts


def _form_note(prompting: Prompting) -> str:
    after = ", followed by a blank line," if prompting.suffix else ","
    return (
        f"It was trained on prompts and their completions. Give it a bare prompt{after} written as those in its "
        "training data were, and decode greedily. Its chat template passes the last user message on in that form."
    )


def _transformers_code(contents: Contents) -> str:
    place = literal(contents.repo or ".")
    return (
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained({place})\n"
        f"model = AutoModelForCausalLM.from_pretrained({place})\n"
    )


def _peft_code(contents: Contents, prompting: Prompting) -> str:
    base, place = contents.model.base, literal(contents.repo or ".")
    pinned = "base, revision=revision" if base.hub_name else "base"
    tokenizer = place if prompting.differs_from(base.vocabulary) else pinned
    rows = embedding_rows(contents.model.fetch())
    lines = [
        "from peft import PeftModel",
        "from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast\n",
        f"base, revision = {literal(base.name)}, {literal(base.revision)}"
        if base.hub_name
        else f"base = {literal('../' + base.name + ('/model' if base.run else ''))}  # adjust this path",
        f"tokenizer = PreTrainedTokenizerFast.from_pretrained({tokenizer})",
        f'model = AutoModelForCausalLM.from_pretrained({pinned}, dtype="float32")',
        *([f"model.resize_token_embeddings({rows})"] if rows and rows != base.config.get("vocab_size") else []),
        f"model = PeftModel.from_pretrained(model, {place})",
    ]
    if set(prompting.ends) - set(listed_ends(generation_settings(base))):
        lines.append(f"model.generation_config.eos_token_id = {prompting.ends}")
    return "\n".join(lines) + "\n"


def _generation_code(contents: Contents, prompting: Prompting) -> str:
    generate = "output = model.generate(input_ids=inputs.input_ids, attention_mask=inputs.attention_mask, {})\n"
    if prompting.form == "text":
        inputs = f'inputs = tokenizer({literal(OPENING)}, return_tensors="pt")\n'
        return inputs + generate.format("max_new_tokens=20") + "print(tokenizer.decode(output[0]))\n"
    settings = f"max_new_tokens={_answer_tokens(contents)}"
    if prompting.form == "pair":
        inputs = f'inputs = tokenizer({literal(PROMPT + prompting.suffix)}, return_tensors="pt")\n'
        settings += ", do_sample=False"
    else:
        inputs = (
            f'messages = [{{"role": "user", "content": {literal(QUESTION)}}}]\n'
            "inputs = tokenizer.apply_chat_template("
            'messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")\n'
        )
    shown = "print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))\n"
    return inputs + generate.format(settings) + shown


def _answer_tokens(contents: Contents) -> int:
    return min(ANSWER_TOKENS, (contents.model.context or 2 * ANSWER_TOKENS) // 2)


def _llama_cpp(contents: Contents, prompting: Prompting) -> list[str]:
    models = [f"-m {contents.gguf_files[0].name}"] if contents.gguf_files else []
    if "gguf-adapter" in contents.formats:
        # The base's GGUF decides where a text stops, and may not know the token that ends this adapter's answers.
        unknown = prompting.ends[0] not in listed_ends(generation_settings(contents.model.base))
        stop = f" --override-kv tokenizer.ggml.eot_token_id=int:{prompting.ends[0]}" if unknown else ""
        own = prompting.form == "chat" and prompting.differs_from(contents.model.base.vocabulary)
        template = " --chat-template-file chat_template.jinja" if own else ""
        models.append(f"-m BASE.gguf --lora {contents.gguf_adapter_name}{stop}{template}")
    has_schema = SCHEMA_FILE in contents.extras
    if not models:
        return [f"Its answers follow the JSON schema in {SCHEMA_FILE}."] if has_schema else []
    has_schema &= contents.takes_schema
    prompt = {
        "text": f"-p {literal(OPENING)} -n 64 -no-cnv",
        "chat": f"-p {literal(QUESTION)} -n {_answer_tokens(contents)} --jinja --single-turn",
        "pair": f"-p {literal(PROMPT + prompting.suffix)} -n {_answer_tokens(contents)} --temp 0 -no-cnv",
    }[prompting.form]
    schema = f" --json-schema-file {SCHEMA_FILE}" if has_schema else ""
    commands = [f"llama-completion {model} {prompt}{schema}" for model in models]
    if contents.gguf_files and prompting.form != "text":
        commands.append(f"llama-server {models[0]}{' --temp 0' if prompting.form == 'pair' else ''}{schema}")
    note = "With llama.cpp, which does not normalise text: send it NFC, or accented letters get other tokens."
    note += f" `--json-schema-file` holds every answer to the JSON schema in {SCHEMA_FILE}." if has_schema else ""
    if contents.gguf_files and prompting.ignores_system:
        note += " It was trained without a system message, so the GGUF's template leaves one out."
    return [note, "```sh\n" + "\n".join(commands) + "\n```"]
