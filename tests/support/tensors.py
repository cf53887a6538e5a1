"""Bytes that look like a model in training, and the files that hold them."""

import io
import json
import zipfile

import numpy as np


def weights(size, step=0, seed=0, width=2):
    """`size` bytes of bf16 or fp32 weights, which drift a little with each step."""
    chance, count = np.random.default_rng(seed), size // width
    start, direction = chance.normal(0, 0.05, (2, count)).astype(np.float32)
    words = (start + direction * np.float32(step * 1e-4)).view("<u4")
    return (words >> 16).astype("<u2").tobytes() if width == 2 else words.tobytes()


def safetensors(tensors, note=""):
    header, at = {"__metadata__": {"note": note}}, 0
    for number, data in enumerate(tensors):
        span = [at, at := at + len(data)]
        header[f"layer.{number}"] = {"dtype": "U8", "shape": [len(data)], "data_offsets": span}
    text = json.dumps(header).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *tensors])


def archive(tensors, note=""):
    """Laid out like `torch.save`: what comes first may grow, and move every tensor."""
    with zipfile.ZipFile(output := io.BytesIO(), "w") as members:
        members.writestr(zipfile.ZipInfo("model/notes"), note)
        for number, data in enumerate(tensors):
            members.writestr(zipfile.ZipInfo(f"model/data/{number}"), data)
    return output.getvalue()
