"""Limits that contradict each other are refused with values that work."""

import re

import pytest

from syncd.config.settings import Settings
from syncd.errors import UsageError


def budget(to="s3://bucket/x", **limits):
    return Settings.of(".", {"to": to, **limits}).budget()


@pytest.mark.parametrize("to", ["store", "s3://bucket/x", "gs://bucket/x"])
@pytest.mark.parametrize(
    "limits",
    [
        {"memory": "50MB"},
        {"memory": "0", "concurrency": "4"},
        {"memory": "200MiB", "concurrency": "64"},
        {"bandwidth": "0"},
        {"bandwidth": "1Mbit/s"},
        {"bandwidth": "1MB/s", "concurrency": "8"},
    ],
)
def test_each_value_that_a_refusal_offers_works(to, limits):
    with pytest.raises(UsageError) as raised:
        budget(to, **limits)
    offers = re.findall(r"--(\w+) (\S+)", raised.value.remedy)
    assert offers
    for name, value in offers:
        assert budget(to, **limits | {name: value}).concurrency >= 1


def test_auto_follows_the_limits_that_are_given():
    usual = budget(bandwidth="auto", concurrency="auto", memory="auto")
    assert (usual.concurrency, usual.bandwidth) == (8, None)
    assert budget(memory="140MiB").concurrency < 8 < budget(memory="1GiB").concurrency
    assert budget("gs://bucket/x").concurrency < 8
    assert budget(bandwidth="512KiB/s").concurrency == 2
    assert budget(concurrency=100).concurrency == 100
    assert budget(bandwidth="400Mbit/s").bandwidth == 50_000_000


@pytest.mark.parametrize(
    "limits", [{"bandwidth": "fast"}, {"bandwidth": "5Mb/s"}, {"concurrency": 0}, {"memory": "-1"}]
)
def test_a_wrong_value_is_told_with_the_right_form(limits):
    with pytest.raises(UsageError, match=r"give a .*, or auto"):
        budget(**limits)
