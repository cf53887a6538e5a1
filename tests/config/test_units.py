import pytest

from syncd.config.units import format_age, format_duration, parse_duration, parse_rate, parse_size

READINGS = {
    parse_duration: {30: 30, "30s": 30, "5 min": 300, "1h30m": 5400, "1 Day": 86400, "5ms": 0.005},
    parse_size: {1024: 1024, "50MB": 50_000_000, "2 GiB": 2 << 30, "1.5k": 1500},
    parse_rate: {"50MB/s": 50e6, "50mb/s": 50e6, "1MiB": 1 << 20, "8MBps": 8e6, "8Mbps": 1e6,
                 "400 Mbit/s": 50e6},
}  # fmt: skip


@pytest.mark.parametrize("parse", READINGS)
def test_values_as_people_type_them(parse):
    assert {text: parse(text) for text in READINGS[parse]} == READINGS[parse]


@pytest.mark.parametrize("parse", READINGS)
@pytest.mark.parametrize("text", ["", "-1", "1,5", "nan", "1e999", "1h30", "50Mb/s", True])
def test_what_is_wrong_or_ambiguous_is_refused(parse, text):
    with pytest.raises(ValueError, match="give a"):
        parse(text)


@pytest.mark.parametrize("seconds", [0, 0.25, 30, 90, 7200, 86400])
def test_a_formatted_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


def test_ages():
    ages = [format_age(seconds) for seconds in (-3, 119, 120, 7200, 200_000)]
    assert ages == ["0 s ago", "119 s ago", "2 min ago", "2 h ago", "2 d ago"]
