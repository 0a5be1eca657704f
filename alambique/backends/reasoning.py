"""Take a model's reasoning out of its reply, in each of the ways that model families mark it."""

import re

_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning|scratchpad)"
# These are XML-like tags, and the marks of Magistral, Kimi, OpenThinker, Command, Gemma 4, Granite 3.2 and gpt-oss.
_MARKS = [
    (rf"<{_TAG}>", rf"</{_TAG}>"),
    (r"\[THINK\]", r"\[/THINK\]"),
    ("◁think▷", "◁/think▷"),
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),
    (r"<\|channel>thought", r"<channel\|>"),
    ("Here is my thought process:", "Here is my response:"),
    (r"(?:<\|start\|>assistant)?<\|channel\|>analysis", r"<\|channel\|>final.{0,40}?<\|message\|>"),
    (r"(?-i:analysis(?=[A-Z]))", "assistantfinal"),  # This is gpt-oss, where a server drops special tokens.
]
_BLOCKS = [(re.compile(rf"\s*{start}", re.I), re.compile(end, re.I)) for start, end in _MARKS]
# A chat template may write the opening mark itself, so that a reply holds only the closing one.
_LONE_END = re.compile(r"</(?:\w+:)?think>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final.{0,40}?<\|message\|>")
_WRAPPER = re.compile(
    r"\A\s*(?:<answer>|<response>|<\|begin_of_solution\|>|<\|START_RESPONSE\|>)"
    r"|(?:</answer>|</response>|<\|end_of_solution\|>|<\|END_RESPONSE\|>|<\|return\|>|<\|end\|>)\s*\Z"
)


def without_reasoning(text: str, prompt: str = "") -> str:
    """Return what follows the reasoning, which is nothing if that never ends.

    A closing mark that also stands in the `prompt` was quoted from there, and is a part of the answer.
    """
    answer = text
    while block := next((end for start, end in _BLOCKS if start.match(answer)), None):
        answer = answer[closed.end() :] if (closed := block.search(answer)) else ""
    for mark in reversed(list(_LONE_END.finditer(answer))):
        if mark[0] not in prompt:
            answer = answer[mark.end() :]
            break
    return text if answer == text else _WRAPPER.sub("", answer).strip()
