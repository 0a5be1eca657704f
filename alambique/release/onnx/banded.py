"""ModernBERT's attention for export, in time and memory that grow with what each token really sees.

Two layers in three see only `reach` tokens to either side. Exported as it stands, that is a full square of scores under
a mask: 3.2 GB a layer at 8,192 tokens. Here each block of `reach` queries meets the three blocks of keys around it.
The other layers have no mask at all, which lets onnxruntime compute them in tiles.
"""

from typing import Any

import torch
from torch import Tensor, nn

HIDDEN = -1e30  # added to the score of a key that is out of sight


class Banded(nn.Module):
    """A ModernBertModel, changed in place, for one sequence without padding."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self._reach = encoder, encoder.config.sliding_window
        for layer in encoder.layers:
            layer.attn = _Attention(layer.attn, encoder.config.num_attention_heads)

    def forward(self, input_ids: Tensor) -> Tensor:
        # Not the model's own forward, which goes through a set, and so would write other bytes in each process.
        encoder, length = self.encoder, input_ids.shape[1]
        states = encoder.embeddings(input_ids=input_ids)
        bands = {"full_attention": None, "sliding_attention": _band(length, self._reach)}
        positions, kinds = torch.arange(length)[None], encoder.config.layer_types
        angles = {kind: encoder.rotary_emb(states, positions, kind) for kind in dict.fromkeys(kinds)}
        for layer, kind in zip(encoder.layers, kinds, strict=True):
            states = layer(states, attention_mask=bands[kind], position_embeddings=angles[kind])
        return encoder.final_norm(states)


def _band(length: int, reach: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens of each block's queries [blocks, reach] and keys [blocks, 3 reach], and the bias between them."""
    size = max(reach, 1)
    starts = torch.arange(0, length, size)[:, None]
    queries, keys = starts + torch.arange(size), starts + torch.arange(-size, 2 * size)
    near = (queries[:, :, None] - keys[:, None, :]).abs() <= reach
    bias = torch.where(near & ((keys >= 0) & (keys < length))[:, None, :], 0.0, HIDDEN)
    queries, keys = (torch.where((tokens >= 0) & (tokens < length), tokens, 0) for tokens in (queries, keys))
    return queries, keys, bias[:, None]


class _Attention(nn.Module):
    def __init__(self, original: Any, heads: int) -> None:
        super().__init__()
        self.Wqkv, self.Wo, self._heads = original.Wqkv, original.Wo, heads

    def forward(
        self, states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Any, **_: Any
    ) -> tuple[Tensor, None]:
        cos, sin = (table[0, :, : table.shape[2] // 2] for table in position_embeddings)
        queries, keys, values = self.Wqkv(states).chunk(3, -1)
        first = torch.zeros(1, dtype=torch.int64)
        queries, keys = (self._operator("RotaryEmbedding", each, first, cos, sin) for each in (queries, keys))
        if attention_mask is None:
            return self.Wo(self._operator("MultiHeadAttention", queries, keys, values)), None
        asking, seen, bias = attention_mask
        blocks = queries.index_select(1, asking.flatten()).view(*asking.shape, -1)
        around = (each.index_select(1, seen.flatten()).view(*seen.shape, -1) for each in (keys, values))
        mixed = self._operator("MultiHeadAttention", blocks, *around, None, None, bias)
        return self.Wo(mixed.view(1, -1, states.shape[2]).index_select(1, torch.arange(states.shape[1]))), None

    def _operator(self, name: str, first: Tensor, *others: Tensor | None) -> Tensor:
        attributes: Any = {"num_heads": self._heads} if name == "MultiHeadAttention" else {}
        return torch.onnx.ops.symbolic(
            f"com.microsoft::{name}", (first, *others), attributes, dtype=first.dtype, shape=first.shape, version=1
        )
