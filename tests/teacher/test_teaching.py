from types import SimpleNamespace

import pytest

from alambique.backends.reply import Reply
from alambique.teacher.labeller import TeacherPrompt


@pytest.mark.parametrize(
    ("written", "answer"), [("<think>\nTwo and five.\n</think>\n\nSeven.", "Seven."), ("<think>Hm.</think>\n", None)]
)
def test_reasoning_is_no_part_of_a_local_teachers_answer(written, answer):
    prompt = TeacherPrompt(SimpleNamespace(chats=True), [], None)
    assert prompt.read(Reply(written, True)).answer == answer
