"""What the callback writes, for results of any content and on a disk that fails."""

import io
import json
import math
from decimal import Decimal

import numpy as np
import pytest
from PIL import Image

from syncd_ray import media
from syncd_ray.files import RESULTS, Facts, Results, read_facts, write_facts
from syncd_ray.plain import plain


class Tensor:
    """As those of PyTorch, JAX and CuPy: no number, and no NumPy array."""

    def __init__(self, values):
        self.shape, self.tolist = np.shape(values), lambda: values


class Unprintable:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.5), 0.5),
        (np.longdouble(0.5), 0.5),
        (np.bool_(True), True),
        (np.array([[3]]), 3),
        (np.arange(3), [0, 1, 2]),
        (np.zeros(5000), None),
        (Tensor(0.5), 0.5),
        (Tensor([2]), 2),
        (Tensor([1, 2]), [1, 2]),
        (Decimal("0.5"), 0.5),
        (math.inf, math.inf),
        ({1: ("a", None)}, {"1": ["a", None]}),
        ({"bad": Unprintable(), "good": 1}, {"bad": None, "good": 1}),
    ],
)
def test_any_value_becomes_json(value, expected):
    assert json.dumps(plain(value)) == json.dumps(expected)


def test_rows_that_the_disk_refused_are_written_with_the_next(tmp_path):
    results, log = Results(tmp_path), tmp_path / RESULTS
    log.mkdir()
    with pytest.raises(IsADirectoryError):
        results.append({"step": 1})
    assert results.unwritten == 1

    log.rmdir()
    results.append({"step": 2})

    assert log.read_text() == '{"step": 1}\n{"step": 2}\n'
    assert results.unwritten == results.lost == 0


def test_half_a_line_of_a_killed_driver_costs_no_other_row(tmp_path):
    (tmp_path / RESULTS).write_text('{"step": 1}\n{"st')
    Results(tmp_path).append({"step": 2})
    assert (tmp_path / RESULTS).read_text() == '{"step": 1}\n{"st\n{"step": 2}\n'


def test_shorter_facts_replace_longer_ones(tmp_path):
    write_facts(tmp_path, Facts("id", "name", "running", notes="long " * 50))
    write_facts(tmp_path, short := Facts("id", "name", "paused"))
    assert read_facts(tmp_path) == short


@pytest.mark.parametrize(
    "white",
    [
        np.full((5, 7, 3), 255, np.uint8),
        np.ones((3, 5, 7)),
        np.ones((5, 7, 1), bool),
        np.full((1, 5, 7, 3), 255.0),
    ],
)
def test_an_array_becomes_the_picture_that_it_shows(tmp_path, white):
    assert media.is_media(white)
    listing = tmp_path / media.save(white, tmp_path, media.MediaOptions(image_caption="white"))

    (item,) = json.loads(listing.read_text())
    picture = Image.open(io.BytesIO(listing.with_name(item["file"]).read_bytes()))
    assert (item["kind"], item["caption"]) == ("image", "white")
    assert picture.convert("RGB").getcolors() == [(35, (255, 255, 255))]
    assert picture.size == (7, 5)
