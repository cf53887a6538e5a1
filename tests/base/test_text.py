import pytest

from syncd.base import decode


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_as_people_save_it(encoding):
    text = "épreuve;coût\n1;2 €\n"
    assert decode(text.encode(encoding)) == text


def test_a_byte_that_windows_leaves_undefined_costs_only_itself():
    assert decode(b"co\xfbt \x81 \x80") == "coût \ufffd €"
