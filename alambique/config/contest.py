"""Define the keys of recipes/contest.toml, which holds their values and says what each is for."""

from typing import Literal

from alambique.config.values import Count, Positive, Section, Share, Weight, Whole

PREFIX = "contest."


class Contest(Section):
    linear_share: Share
    linear_seconds: Positive
    curve_share: Share
    solved: Share
    easy: Share
    hard: Share
    large_layers: Whole
    few_rows_a_label: Whole
    teacher_share: Share
    before_generator_share: Share
    span_layers: Whole
    few_labels: Whole
    few_labels_layers: Whole
    label_passes: Count
    noisy: Share
    noisy_passes: Count
    noisy_muon_lr: Positive
    noisy_adamw_lr: Positive
    span_passes: Count
    mixed_passes: Count
    few_rows: Whole
    few_rows_passes: Count
    most_swaps: Whole
    decision_rows_a_label: Whole
    decision_passes: Count
    parameters_at_ten_minutes: Count
    batch_at_ten_minutes: Positive
    growth: Share
    fewest_parameters: Count
    most_parameters: Count
    fresh_passes: Count
    pretrained_passes: Count
    more_swaps: Share
    rows_a_minute_for_more_swaps: Whole
    pretrained_seconds: Weight
    taught_share: Share


class ContestRecipe(Section):
    format: Literal[1]
    contest: Contest
