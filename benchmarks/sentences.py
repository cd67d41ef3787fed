"""Real text, the descriptions of Debian's packages, and its sentence embeddings by two models.

All are made once and kept in the user's cache folder, so that an update of the package lists changes
none. `python -m benchmarks.sentences` makes them ahead of time.
"""

import importlib.util
import io
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from benchmarks import mpnet

MODEL = "Xenova/all-MiniLM-L6-v2"
_BATCH, _WIDE_ROWS = 128, 10_000
_PACKAGES = ("huggingface_hub", "onnxruntime", "safetensors", "tokenizers")


def _cached(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tileknn-benchmarks", name)


def _keep(path: Path, content: bytes) -> None:
    """Writes the file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)


def texts() -> list[str]:
    """One line for each package, in the order of their names. Empty where APT lists no packages."""
    path = _cached("descriptions.txt")
    if not path.exists():
        if not shutil.which("apt-cache"):
            return []
        listing = subprocess.run(["apt-cache", "dumpavail"], stdout=subprocess.PIPE, check=True).stdout
        if not (lines := re.findall(rb"^Description(?:-en)?: (.+)", listing, re.MULTILINE)):
            return []
        _keep(path, b"\n".join(lines))
    return path.read_text("utf-8", "replace").split("\n")


def missing() -> str | None:
    """Why there can be no embeddings here, if so."""
    if absent := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        return f"it needs {', '.join(absent)}, of the `bench` extra"
    return None if texts() else "`apt-cache dumpavail` lists no packages"


def embeddings() -> NDArray[np.float32]:
    """A row of 384 features and unit length for each of the texts."""
    return _embedded(MODEL, _minilm, texts())


def wide_embeddings() -> NDArray[np.float32]:
    """A row of 768 features and unit length for each of 10,000 texts, which take two minutes to make."""
    lines = texts()
    return _embedded(mpnet.MODEL, mpnet.load, lines[:: max(1, len(lines) // _WIDE_ROWS)][:_WIDE_ROWS])


def _embedded(model: str, load: Callable[[], mpnet.Encoder], lines: list[str]) -> NDArray[np.float32]:
    digest = xxhash.xxh3_64_hexdigest("\n".join([model, *lines]).encode())
    path = _cached(f"embeddings-{digest}.npy")
    if not path.exists():
        encode = load()
        parts = [(places, encode(ids).mean(axis=1)) for places, ids in _batches(model, lines)]
        places, rows = map(np.concatenate, zip(*parts, strict=True))
        rows = rows[np.argsort(places)]
        np.save(packed := io.BytesIO(), rows / np.linalg.norm(rows, axis=1, keepdims=True))
        _keep(path, packed.getvalue())
    return np.load(path)


def _batches(model: str, lines: list[str]) -> Iterator[tuple[NDArray[np.intp], NDArray[np.int64]]]:
    """Yields the places and the tokens of texts of one length, which need no padding."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()
    tokens = [tokenizer.encode(line, padding=None).ids for line in lines]
    lengths = np.array([len(ids) for ids in tokens])
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for batch in np.split(alike, range(_BATCH, len(alike), _BATCH)):
            yield batch, np.array([tokens[place] for place in batch], np.int64)


def _minilm() -> mpnet.Encoder:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    onnxruntime.disable_telemetry_events()
    model = onnxruntime.InferenceSession(
        hf_hub_download(MODEL, "onnx/model.onnx"), providers=["CPUExecutionProvider"]
    )
    return lambda ids: model.run(
        None, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    )[0]


if __name__ == "__main__":
    if reason := missing():
        raise SystemExit(f"No embeddings: {reason}.")
    for make in (embeddings, wide_embeddings):
        print("{:,} × {} in {}".format(*make().shape, _cached("")))
