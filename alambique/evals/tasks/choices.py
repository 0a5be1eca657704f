"""Multiple choice: the answer is the option whose text the model finds likeliest after the question."""

from functools import partial

import numpy as np

from alambique.backends.loaded import LoadedModel
from alambique.config.exams import ExamSpec
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.evals.exam import Exam, Scores, Tree
from alambique.evals.overlap import telltale
from alambique.evals.predictions import Prediction
from alambique.evals.tasks.questions import Question, read_questions
from alambique.evals.tasks.shots import FEWER_SHOTS, draw_shots, fit_shots, worded
from alambique.files import fingerprint


def choices_exam(task: ExamSpec) -> Exam:
    rows = read_questions(task.data, task.columns)
    pool = [question for question in rows if question]
    questions = [question for question in rows[: task.limit] if question]
    if not questions:
        raise InputError(f"{task.data}: every question is annulled.")
    shots_for = draw_shots(task, [question.text for question in pool])

    def lay_out(loaded: LoadedModel, question: Question, shots: list[int]) -> Tree | None:
        solved = [f"{_stem(task, pool[shot])} {pool[shot].options[pool[shot].right]}\n\n" for shot in shots]
        stem, options = _encode(loaded.model.vocabulary, "".join(solved) + _stem(task, question), question.options)
        return (stem, options) if len(stem) + max(map(len, options)) - 1 <= loaded.context else None

    def score(loaded: LoadedModel) -> Scores:
        laid = [fit_shots(shots_for(i), partial(lay_out, loaded, question)) for i, question in enumerate(questions)]
        trees = {index: tree for index, (tree, _) in enumerate(laid) if tree}
        right = np.full(len(questions), np.nan)
        if not trees:
            return Scores(right)

        from alambique.evals.likelihood import option_likelihoods

        per_character, predictions = [], []
        for index, likelihoods in zip(trees, option_likelihoods(loaded, list(trees.values())), strict=True):
            question = questions[index]
            right[index] = correct = int(likelihoods.argmax()) == question.right
            expected, got = question.options[question.right], question.options[likelihoods.argmax()]
            confidence = float(1 / np.exp(likelihoods - likelihoods.max()).sum())
            predictions.append(Prediction(question.text, expected, got, correct, confidence, question.fields))
            per_character.append((likelihoods / list(map(len, question.options))).argmax() == question.right)
        chance = float(np.mean([1 / len(questions[index].options) for index in trees]))
        figures = {"accuracy_norm": float(np.mean(per_character)), "shots": task.shots or 0}
        remarks = {FEWER_SHOTS: sum(cut for _, cut in laid)}
        return Scores(right, chance=chance, figures=figures, remarks=remarks, predictions=predictions)

    texts = [telltale(question.text, question.options[question.right]) for question in questions]
    identity = fingerprint(
        [[(each.text, each.options, each.right) for each in questions], task.prompt, task.shots or 0]
    )
    return Exam(texts, identity, score, {"annulled": len(rows[: task.limit]) - len(questions)})


def _stem(task: ExamSpec, question: Question) -> str:
    return worded(task, question.text).rstrip(" ")


def _encode(vocabulary: Vocabulary, stem: str, options: list[str]) -> Tree:
    gap = "" if stem[-1].isspace() else " "
    asked = vocabulary.encode(stem)
    return [*vocabulary.begin, *asked] or [vocabulary.end], [
        vocabulary.encode_after(stem, asked, gap + option) or [vocabulary.end] for option in options
    ]
