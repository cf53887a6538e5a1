import pytest

from syncd.errors import StoreError
from syncd.store import Store
from syncd.store.finding import stores_under
from tests.store.helpers import save


@pytest.mark.parametrize("place", ["url", "s3_url", "gcs_url", "azure_url"])
def test_stores_are_found_at_any_depth_and_inside_each_other(request, place):
    prefix = str(request.getfixturevalue(place))
    assert stores_under(prefix) == []
    urls = [f"{prefix}/{name}" for name in ("a", "a/group-1", "team/2026/b [1]")]
    for url in urls:
        with Store(url) as store:
            save(store.writer("a"), {"t/a": b"a"})
    assert stores_under(f"{prefix}/") == urls
    assert stores_under(urls[0]) == urls[:2]


def test_other_files_and_links_are_no_stores(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/format.json").write_text("{}")
    (tmp_path / "data/loop").symlink_to(tmp_path)
    assert stores_under(str(tmp_path)) == []
    with pytest.raises(StoreError, match="cannot look for stores"):
        stores_under(str(tmp_path / "data/format.json"))


def test_a_missing_bucket_is_an_error(s3_url):
    with pytest.raises(StoreError, match="bucket does not exist"):
        stores_under("s3://no-such-bucket/runs")
