import hashlib

import pytest

from syncd.capture.trial import Stamp
from syncd.snapshotter.index import fingerprint, fingerprint_of_file


@pytest.mark.parametrize("path", ["t/a.png", 'it\'s "%d"\n', "é\udcff"])
def test_fingerprints_are_those_in_the_state_of_the_release(path):
    def released(*rows):
        return hashlib.blake2b(repr([*rows]).encode(), digest_size=12).hexdigest()

    stamp = Stamp(0o100644, 5, -1, 2**62, 7)
    assert fingerprint_of_file(path, stamp) == released((path, *stamp))
    assert fingerprint({path: stamp, "a": stamp}) == released(("a", *stamp), (path, *stamp))
