"""The sentence encoder all-mpnet-base-v2 in NumPy, so that wide embeddings need no PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

MODEL = "sentence-transformers/all-mpnet-base-v2"
_LAYERS = _HEADS = 12
_FIRST_POSITION = 2

Array = NDArray[Any]
# Takes texts × tokens, and gives a vector for each token.
Encoder = Callable[[Array], Array]


def _buckets(tokens: int) -> Array:
    """The bucket of each pair of positions: one for each short gap, and ever wider ones from 8 on."""
    ahead = np.arange(tokens) - np.arange(tokens)[:, None]
    gaps = np.abs(ahead)
    wide = 8 + (2 * np.log2(np.maximum(gaps, 8) / 8)).astype(int)
    return 16 * (ahead > 0) + np.where(gaps < 8, gaps, np.minimum(wide, 15))


def _gelu(values: Array) -> Array:
    """GELU in its form with tanh, which is within 0.001 of the model's own and much faster."""
    return values / 2 * (1 + np.tanh(values * (0.7978846 + 0.0356774 * values * values)))


def load() -> Encoder:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def dense(name: str, rows: Array) -> Array:
        return rows @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def normalized(name: str, rows: Array) -> Array:
        rows = (rows - rows.mean(axis=1, keepdims=True)) / np.sqrt(rows.var(axis=1, keepdims=True) + 1e-5)
        return rows * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def encode(ids: Array) -> Array:
        texts, tokens = ids.shape
        positions = weights["embeddings.position_embeddings.weight"][_FIRST_POSITION:][:tokens]
        rows = (weights["embeddings.word_embeddings.weight"][ids] + positions).reshape(ids.size, -1)
        rows = normalized("embeddings", rows)
        bias = weights["encoder.relative_attention_bias.weight"][_buckets(tokens)].transpose(2, 0, 1)
        for layer in (f"encoder.layer.{number}" for number in range(_LAYERS)):
            queries, keys, values = (
                dense(f"{layer}.attention.attn.{part}", rows)
                .reshape(texts, tokens, _HEADS, -1)
                .swapaxes(1, 2)
                for part in "qkv"
            )
            shares = softmax(queries @ keys.mT / keys.shape[-1] ** 0.5 + bias, axis=-1)
            attended = (shares @ values).swapaxes(1, 2).reshape(rows.shape)
            rows = normalized(f"{layer}.attention", rows + dense(f"{layer}.attention.attn.o", attended))
            hidden = _gelu(dense(f"{layer}.intermediate.dense", rows))
            rows = normalized(f"{layer}.output", rows + dense(f"{layer}.output.dense", hidden))
        return rows.reshape(texts, tokens, -1)

    return encode
