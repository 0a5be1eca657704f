"""Weigh a field student's parts on the dev rows, keep those that pay, and calibrate its confidence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from alambique.fields.dataset import Dataset
from alambique.fields.losses import Losses, Wanted, padded
from alambique.runtime.decoding import Calibration, Decoder, log_odds
from alambique.runtime.prediction import Prediction
from alambique.runtime.student import Settings
from alambique.task.metrics import Grades, answer_text

CHUNK_ROWS = 64
TIE = 0.002  # A setting or a part must add this much to the dev score, or the simpler choice stays.
NOISE = 0.015
LOSS_TIE = 0.98  # Or it must cut the dev loss to this share.
JOINING_LOSS = 1.15
OUTSIDE, CUTOFFS = (-0.7, -1.4, 0.7), (0.25, 0.3, 0.4, 0.5)
MARGINS, PRIOR = {"tags": 10.0, "labels": 4.0}, 2.0
TELLING_DEV_ROWS = 20  # Fewer cannot show that a smaller student is as good, so the larger is kept.
USUAL = Calibration(cutoff=0.35)


@dataclass(frozen=True)
class Outputs:
    """Holds what one part says of the dev rows."""

    tags: list[np.ndarray]  # Each is [words, tags].
    labels: np.ndarray  # [rows, labels]
    moves: np.ndarray


@dataclass(frozen=True)
class Mix:
    weights: dict[str, float]  # The key is an output of the graph, such as linear_tags.
    outputs: Outputs
    loss: float
    score: float

    @property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(name.partition("_")[0] for name in self.weights))


class Mixer:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._plan, self._losses = dataset, dataset.plan, Losses(dataset.plan)
        slices = self._plan.head_slices
        self._wanted = [Wanted.of(self._plan, row.target, slices) for row in dataset.dev]
        order = sorted(range(len(dataset.dev)), key=lambda at: len(dataset.dev[at].keys))
        self._chunks = [order[start : start + CHUNK_ROWS] for start in range(0, len(order), CHUNK_ROWS)]

    def mix(self, parts: Mapping[str, Outputs]) -> Mix:
        """Return the sum of the parts with the lowest loss."""
        given, weights, loss = list(parts.values()), dict[str, float](), 0.0
        found = {"tags": np.zeros(len(parts)), "labels": np.zeros(len(parts))}
        for kind, needed, measure in (
            ("tags", self._plan.tags, self._of_tags),
            ("labels", self._plan.heads, self._of_labels),
        ):
            if needed:
                # A linear part's margins are far smaller than log-odds. The weights are found as multiples of these.
                usual = np.array([MARGINS[kind] if name == "linear" else 1.0 for name in parts]) / len(parts)
                found[kind], least = _lowest(partial(measure, given), usual, len(self._wanted))
                loss += least
                weights |= {f"{name}_{kind}": float(weight) for name, weight in zip(parts, found[kind], strict=True)}
        tags = [_sum(found["tags"], rows) for rows in zip(*(each.tags for each in given), strict=True)]
        labels, moves = _sum(found["labels"], [e.labels for e in given]), _sum(found["tags"], [e.moves for e in given])
        mixed = Outputs(tags, labels, moves)
        return Mix(weights, mixed, loss / len(tags), self.grade(mixed).mean)

    def _of_tags(self, parts: Sequence[Outputs], weights: np.ndarray) -> tuple[float, np.ndarray]:
        total, slope, moves = 0.0, np.zeros(len(parts)), _sum(weights, [each.moves for each in parts])
        for chunk in self._chunks:
            scores = [padded([part.tags[at] for at in chunk]) for part in parts]
            loss, by_scores, by_moves = self._losses.of_tags(
                _sum(weights, scores), moves, [self._wanted[at] for at in chunk]
            )
            total += loss
            slope += [
                (by_scores * own).sum() + (by_moves * part.moves).sum() for own, part in zip(scores, parts, strict=True)
            ]
        return total, slope

    def _of_labels(self, parts: Sequence[Outputs], weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, by_logits = self._losses.of_labels(_sum(weights, [each.labels for each in parts]), self._wanted)
        return loss, np.array([(by_logits * part.labels).sum() for part in parts])

    def loss(self, outputs: Outputs) -> float:
        """Return the mean loss of one part as it stands."""
        tags = self._of_tags([outputs], np.ones(1))[0] if self._plan.tags else 0
        return (tags + (self._of_labels([outputs], np.ones(1))[0] if self._plan.heads else 0)) / len(outputs.tags)

    def _predictions(self, outputs: Outputs, calibration: Calibration) -> list[Prediction]:
        decoder, rows = Decoder(self._plan, outputs.moves, calibration), self._dataset.dev
        scored = zip(rows, outputs.tags, outputs.labels, strict=True)
        return [decoder.decode(row.text.text, row.text.words, tags, labels) for row, tags, labels in scored]

    def _grades(self, predictions: Sequence[Prediction]) -> Grades:
        return self._dataset.task.grade([answer_text(each.value) for each in predictions], self._dataset.dev_examples)

    def grade(self, outputs: Outputs, calibration: Calibration = USUAL) -> Grades:
        return self._grades(self._predictions(outputs, calibration))

    def ceiling(self) -> float:
        """Return the dev score of a student that gets every tag and label right, which is all that the plan allows."""
        count = self._plan.tag_count
        tags = [np.float32(20) * each.tag_chances(count) for each in self._wanted]
        labels = np.stack([np.where(each.labels > 0, 10.0, -10.0) for each in self._wanted])
        return self.grade(Outputs(tags, labels, np.zeros((count, count), np.float32))).mean

    def settings(self, mix: Mix, encoder_window: int) -> tuple[Settings, float]:
        """Return the settings to ship, with the calibration that suits the dev rows, and their score."""
        best, score = USUAL, mix.score
        trials = [("outside", each) for each in OUTSIDE if self._plan.tags and self._dataset.task.metric != "accuracy"]
        trials += [("cutoff", each) for each in CUTOFFS if any(head.several for head in self._plan.heads)]
        for key, value in trials:
            if (found := self.grade(mix.outputs, trial := replace(best, **{key: value})).mean) > score + TIE:
                best, score = trial, found
        predictions = self._predictions(mix.outputs, best)
        odds, right = np.array([log_odds(each.confidence) for each in predictions]), self._grades(predictions).right

        def surprise(line: np.ndarray) -> float:
            chances = expit(line[0] * odds + line[1]).clip(1e-9, 1 - 1e-9)
            return (
                -(right @ np.log(chances) + (1 - right) @ np.log(1 - chances)) + (line[0] - 1) ** 2 + 0.1 * line[1] ** 2
            )

        slope, intercept = minimize(surprise, [1.0, 0.0], bounds=[(0.05, 5), (-10, 10)]).x.tolist()
        calibration = asdict(replace(best, slope=slope, intercept=intercept))
        moves = mix.outputs.moves.astype(float).round(4).tolist()
        return Settings(self._dataset.window, encoder_window, mix.weights, moves, calibration), score


def best_mix(mixes: Sequence[Mix]) -> Mix:
    """Return the best of the linear part, the network and both, in that order. Of two that tie, the smaller wins."""
    smallest, *larger = mixes
    if not larger or len(smallest.outputs.tags) < TELLING_DEV_ROWS:
        return mixes[-1]
    # The linear part is small beside a network, and helps on fresh rows more often than the dev rows can show.
    network = larger[-1] if larger[-1].loss < JOINING_LOSS * larger[0].loss else larger[0]
    return network if repays_its_size((network.score, network.loss), (smallest.score, smallest.loss)) else smallest


def repays_its_size(larger: tuple[float, float | None], smaller: tuple[float, float | None]) -> bool:
    """Say whether the larger of two students is the better, by their dev scores and, where both have one, losses.

    Scores within NOISE of each other often swap places on fresh rows, and a clearly lower loss seldom does.
    """
    (score, loss), (other_score, other_loss) = larger, smaller
    if loss is None or other_loss is None:
        return score > other_score + TIE
    return score > other_score + (-NOISE if loss < LOSS_TIE * other_loss and other_score < 1 else NOISE)


def _lowest(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]], usual: np.ndarray, rows: int
) -> tuple[np.ndarray, float]:
    """Return the weights with the lowest summed loss, and that loss. With few rows they stay near the usual ones."""

    def penalised(logs: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = loss(weights := usual * np.exp(logs))
        return (value + PRIOR * logs @ logs) / rows, (slope * weights + 2 * PRIOR * logs) / rows

    best = minimize(penalised, 0 * usual, jac=True, bounds=[(-4, 2)] * len(usual), options={"maxfun": 15, "ftol": 1e-5})
    return usual * np.exp(best.x), best.fun * rows


def _sum(weights: np.ndarray, arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.sum([np.float32(weight) * array for weight, array in zip(weights, arrays, strict=True)], axis=0)
