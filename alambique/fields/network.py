"""Define the network of a field student: an encoder's vectors and word features, a BiLSTM, and a head for each field.

The encoder is frozen and runs once, so a pass over the rows costs a tenth of one that tunes it. In the same minutes,
tuning some or all of its layers scored no better.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from alambique.config.schema import Fields
from alambique.fields.encoder import Encoder
from alambique.fields.sizes import FEATURE_WIDTH
from alambique.runtime.plan import COPY, MISSING, Plan
from alambique.runtime.question import QUESTION_FEATURES

FEATURE_DROPOUT = (0.25, 0.15, 0.15, 0.02)  # A word is hidden more often than its shape, as new words will be.
QUESTION_DROPOUT = 0.05
SENTENCE_SCALE = 0.3


@dataclass(frozen=True)
class Inputs:
    """Holds a batch as tensors."""

    features: Tensor  # [rows, words, features]
    lengths: Tensor  # [rows]
    vectors: Tensor | None  # [rows, words, width]
    sentences: Tensor | None  # [rows, hidden]


class Network(nn.Module):
    supports_gradient_checkpointing = False

    def __init__(self, plan: Plan, settings: Fields, features: int, encoder: Encoder | None, prior: np.ndarray) -> None:
        """`prior` [labels] is how often each label is right."""
        super().__init__()
        self.dropout, width = settings.dropout, settings.width
        hidden, layers = (encoder.hidden, len(encoder.layers)) if encoder else (0, 0)
        self.features = nn.Embedding(features + 1, FEATURE_WIDTH)
        nn.init.normal_(self.features.weight, std=0.1)
        self.project = nn.Linear(hidden * (2 if layers else 1), width) if encoder else None
        self.hiding = FEATURE_DROPOUT + (QUESTION_DROPOUT,) * (QUESTION_FEATURES if plan.question else 0)
        given = len(self.hiding) * FEATURE_WIDTH + (width if encoder else 0)
        # Labels alone gain nothing from a BiLSTM over an encoder's layers.
        recurrent = bool(plan.tags) or not layers
        self.lstms = nn.ModuleList(nn.LSTM(given, width, batch_first=True) for _ in range(2 * recurrent))
        self.widen = None if recurrent else nn.Linear(given, 2 * width)
        self.outputs = Heads(plan, 2 * width, hidden, prior)

    def get_input_embeddings(self) -> nn.Module:
        return self.features

    def get_output_embeddings(self) -> nn.Module:
        return self.outputs

    def _dropped(self, values: Tensor, share: float) -> Tensor:
        # Drawing uniform numbers is several times faster on a CPU than the Bernoulli draws of F.dropout.
        return values * (torch.rand_like(values) > share) / (1 - share) if self.training else values

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the scores [rows, words, tags] and the logits [rows, labels]."""
        vectors, sentences = inputs.vectors, inputs.sentences
        features, device = inputs.features, inputs.features.device
        with torch.autocast(device.type, enabled=False):
            if self.training:
                features = features * (
                    torch.rand(features.shape, device=device) > features.new_tensor(self.hiding, dtype=torch.float)
                )
            words = self.features(features).flatten(2)
            if self.project and vectors is not None and sentences is not None:
                words = torch.cat([self.project(self._dropped(vectors, self.dropout)), words], 2)
                sentences = self._dropped(sentences, self.dropout / 2)
            words, places = self._dropped(words, 0.75 * self.dropout), torch.arange(words.shape[1], device=device)
            live = places < inputs.lengths[:, None]
            if self.widen:
                states = F.gelu(self.widen(words))
            else:
                # Each row is reversed within its own length, so that the backward LSTM reads no padding first.
                reverse = torch.where(live, inputs.lengths[:, None] - 1 - places, places)[..., None]
                backward = self.lstms[1](words.take_along_dim(reverse, 1))[0].take_along_dim(reverse, 1)
                states = torch.cat([self.lstms[0](words)[0], backward], 2)
            return self.outputs(self._dropped(states, 1.5 * self.dropout), live, sentences)


class Heads(nn.Module):
    head_of: Tensor
    value_of: Tensor

    def __init__(self, plan: Plan, width: int, hidden: int, prior: np.ndarray) -> None:
        super().__init__()
        self.tags = nn.Linear(width, plan.tag_count) if plan.tags else None
        self.moves = nn.Parameter(torch.zeros(plan.tag_count, plan.tag_count), requires_grad=bool(plan.tags))
        self.labels = nn.Linear(width + hidden, len(prior)) if plan.heads else None
        if self.labels:
            nn.init.zeros_(self.labels.weight)
            self.labels.bias.data = torch.tensor(np.log(prior + 1e-4), dtype=torch.float)
            # Each head looks at words of its own, and a value that several fields have is learned once for them all.
            pairs = [(index, value) for index, head in enumerate(plan.heads) for value in head.values]
            shared: dict[object, int] = {}
            values = [shared.setdefault(pair if pair[1] in (MISSING, COPY) else pair[1], len(shared)) for pair in pairs]
            self.register_buffer("head_of", torch.tensor([index for index, _ in pairs]))
            self.register_buffer("value_of", torch.tensor(values))
            self.attention, self.values = nn.Linear(width, len(plan.heads)), nn.Embedding(len(shared), width)
            nn.init.normal_(self.values.weight, std=0.02)

    def forward(self, states: Tensor, live: Tensor, sentences: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = self.tags(states) if self.tags else states.new_zeros(*live.shape, 1)
        if not self.labels:
            return scores, states.new_zeros(len(states), 0)
        padding = ~live[..., None]
        pooled = [
            states.masked_fill(padding, -1e4).amax(1),
            *([] if sentences is None else [SENTENCE_SCALE * sentences]),
        ]
        looked = self.attention(states).masked_fill(padding, -1e4).softmax(1).transpose(1, 2) @ states
        by_value = (looked @ self.values.weight.T)[:, self.head_of, self.value_of]
        return scores, self.labels(torch.cat(pooled, 1)) + by_value
