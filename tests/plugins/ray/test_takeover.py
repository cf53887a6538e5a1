"""Reading Ray's own storage in each cloud. `test_going_on.py` takes whole sweeps over."""

import fsspec
import pytest

from syncd_ray.tune.takeover import PlainSweep
from tests.support.command import picture

pytestmark = pytest.mark.slow

KEPT = (
    "tuner.pkl",
    "experiment_state-1.json",
    "t[lr=1]/params.json",
    "t[lr=1]/checkpoint_000001/.syncd-complete",
    "t[lr=1]/checkpoint_000001/a/weights",
)
LEFT = ("format.json", "packs/00", "t[lr=1]/checkpoint_000002/half")


@pytest.mark.parametrize("cloud", ["s3", "gcs", "azure"])
def test_only_rays_whole_files_are_fetched(tmp_path, request, cloud):
    url = request.getfixturevalue(f"{cloud}_url")
    assert PlainSweep.at(url, "ppo") is None
    kind = pytest.importorskip("gcsfs.core").GCSFileSystem if cloud == "gcs" else None
    bucket = (kind or fsspec.get_filesystem_class(url.partition(":")[0]))(skip_instance_cache=True)
    for path in (*KEPT, *LEFT):
        bucket.pipe_file(f"{url}/ppo/{path}", b"{}")

    assert PlainSweep.at(url, "sac") is None
    assert PlainSweep.at(url, "ppo").url == f"{url}/ppo"
    PlainSweep.at(f"{url}/ppo", "ppo").fetch(tmp_path)
    assert {path for path, content in picture(tmp_path).items() if content} == {*KEPT}
