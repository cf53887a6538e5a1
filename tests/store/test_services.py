"""Where real services differ from the emulators. A mock in front of one plays the difference."""

import email.utils
import re
import shlex
import time
from urllib.parse import parse_qs, urlsplit

import fsspec.config
import pytest

from syncd.base.parallel import run_all
from syncd.doctor.store import check_store
from syncd.store import Retention, Store, StoreRefusedError, restore
from tests.store.helpers import contents, files_under, ids, save
from tests.support.stores import BUCKET, point_at
from tests.support.waiting import free_port

pytestmark = pytest.mark.slow

SESSION = b"""<CreateSessionResult><Credentials><SessionToken>t</SessionToken>
<AccessKeyId>a</AccessKeyId><SecretAccessKey>s</SecretAccessKey>
<Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"""


def refusal(status, code, message="", headers=()):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return status, [("Content-Type", "application/xml"), *headers], body.encode()


def play(proxy, difference):
    """`difference(method, path, headers, forward)` gives a reply, or None for the emulator's."""
    upstream = proxy.forward

    def serve(method, path, headers, body):
        def forward(path=path):
            return upstream(method, path, headers, body)

        return difference(method, path, headers, forward) or forward()

    proxy.forward = serve


@pytest.fixture(params=["botocore", "s3fs"])
def s3(request, s3_proxy, monkeypatch):
    if request.param == "s3fs":
        monkeypatch.setitem(fsspec.config.conf, "s3", {"requester_pays": False})
    return s3_proxy


def rejects_conditions(method, path, headers, forward):
    return refusal(501, "NotImplemented") if "If-None-Match" in headers else None


def ignores_conditions(method, path, headers, forward):
    headers.pop("If-None-Match", None)


@pytest.mark.parametrize("server", [rejects_conditions, ignores_conditions])
def test_a_server_without_conditional_writes_takes_one_writer(s3, s3_url, server, caplog):
    play(s3, server)
    assert "one writer at a time" in str([*check_store(s3_url, None)])
    for number in (1, 2):  # a new store, and a restart
        caplog.clear()
        with Store(s3_url) as store:
            writer = store.writer("a")
            assert not writer.takes_several_writers
            assert "one writer at a time" in caplog.text
            assert save(writer, {f"t/{number}": b"x"}).created
    with Store(s3_url) as store:
        assert contents(store.snapshot()) == {"t/1": b"x", "t/2": b"x"}
        # A daemon's pruner commits beside its writer.
        backend = store._history.backend
        won = run_all(lambda n: backend.create("snapshots/3", b"%d" % n), range(4), 4)
        assert sum(won) == 1
        assert backend.read("snapshots/3") == b"%d" % won.index(True)


def test_a_store_with_several_writers_never_drops_the_condition(s3_proxy, s3_url):
    with Store(s3_url) as store:
        writer = store.writer("a")
        play(s3_proxy, rejects_conditions)
        with pytest.raises(StoreRefusedError, match="NotImplemented"):
            save(writer, {"t/a": b"a"})
        assert ids(store) == []


def test_the_remedy_for_a_server_without_checksums_works(s3_proxy, s3_url, monkeypatch):
    def server(method, path, headers, forward):
        return refusal(501, "NotImplemented") if "x-amz-checksum-crc32" in headers else None

    play(s3_proxy, server)
    with Store(s3_url) as store, pytest.raises(StoreRefusedError) as refused:
        store.writer("a")
    monkeypatch.setenv(*refused.value.remedy.split()[-1].split("="))
    with Store(s3_url) as store:
        assert store.writer("a").takes_several_writers


def test_a_directory_bucket_of_s3_express(s3, s3_url, tmp_path):
    bucket = "runs--use1-az4--x-s3"

    def server(method, path, headers, forward):
        query = parse_qs(urlsplit(path).query, keep_blank_values=True)
        if "session" in query:
            return 200, [], SESSION
        if "start-after" in query or not query.get("prefix", ["/"])[0].endswith("/"):
            return refusal(400, "InvalidRequest")
        path = path.replace(bucket, BUCKET)
        if "list-type" not in query:
            return forward(path)
        status, _, body = forward(f"{path}&max-keys=3")
        item = re.compile(rb"<Contents>.*?</Contents>", re.DOTALL)
        items = item.findall(body)
        return status, [], item.sub(lambda _: items.pop(), body)

    play(s3, server)
    url = s3_url.replace(BUCKET, bucket)
    with Store(url) as store, Store(url) as second:
        writers = store.writer("a"), second.writer("b")
        assert writers[0].takes_several_writers
        for n in range(4):
            save(writers[n % 2], {f"t{n}/a": b"%d" % n}, f"t{n}")
        assert ids(store) == [1, 2, 3, 4]
        store.prune(Retention(keep=2))
        assert ids(second) == [3, 4]
    restore(url, tmp_path / "copy")
    assert files_under(tmp_path / "copy") == {f"t{n}/a": b"%d" % n for n in range(4)}


def test_the_remedy_for_a_bucket_that_demands_sse_kms_works(s3_proxy, s3_url, monkeypatch):
    def server(method, path, headers, forward):
        name = "x-amz-server-side-encryption"
        given = headers.get(name), headers.get(f"{name}-aws-kms-key-id")
        if method == "PUT" and given != ("aws:kms", "KEY_ARN"):
            return refusal(403, "AccessDenied", "an explicit deny in a resource-based policy")
        return None

    play(s3_proxy, server)
    with (
        Store(s3_url) as store,
        pytest.raises(StoreRefusedError, match=r"explicit deny.*SSE-KMS") as refused,
    ):
        store.writer("a")
    name, _, value = shlex.split(refused.value.remedy.partition(", and set ")[2])[0].partition("=")
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    fsspec.config.set_conf_env(fsspec.config.conf, {name: value})  # as a new process does
    with Store(s3_url) as store:
        assert contents(save(store.writer("a"), {"t/a": b"a"}).snapshot) == {"t/a": b"a"}


def test_s3_errors_name_their_cause(s3, s3_url):
    causes = {
        (403, "RequestTimeTooSkewed"): "clock is too far .*; set the clock",
        (400, "KMS.DisabledException"): r"SSE-KMS key cannot be used \(KMS.Disabled.*is enabled",
        (403, "AccessDenied"): r"\(AccessDenied: its own words\); check .* deleting there$",
    }
    replies = []
    play(s3, lambda *_: replies[-1])
    with Store(s3_url) as store:
        for reply, expected in causes.items():
            replies.append(refusal(*reply, "its own\nwords."))
            with pytest.raises(StoreRefusedError, match=expected):
                store.experiment()


@pytest.mark.parametrize(("skew", "cause"), [(-3600, "clock"), (3600, "clock"), (0, "credentials")])
def test_azure_tells_a_skewed_clock_from_a_wrong_key(azure_proxy, azure_url, skew, cause):
    date = email.utils.formatdate(time.time() + skew, usegmt=True)
    headers = [("Date", date), ("x-ms-error-code", "AuthenticationFailed")]
    play(azure_proxy, lambda *_: refusal(403, "AuthenticationFailed", "No.", headers))
    with Store(azure_url) as store, pytest.raises(StoreRefusedError, match=cause):
        store.experiment()


@pytest.mark.parametrize("cloud", ["s3", "gcs", "azure"])
def test_a_store_is_reached_through_the_proxy_of_the_environment(cloud, request, monkeypatch):
    url, proxy = (request.getfixturevalue(f"{cloud}_{part}") for part in ("url", "proxy"))
    unreachable = f"http://127.0.0.1:{free_port()}"
    point_at(monkeypatch, cloud, unreachable)
    play(proxy, lambda method, path, headers, forward: forward(path.removeprefix(unreachable)))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", proxy.url)
    with Store(url) as store:
        assert contents(save(store.writer("a"), {"t/a": b"a"}).snapshot) == {"t/a": b"a"}


def test_the_users_own_options_for_a_gcs_session_stay(gcs_proxy, gcs_url):
    sent = []
    play(gcs_proxy, lambda method, path, headers, forward: sent.append(headers))
    fsspec.config.conf["gcs"]["session_kwargs"] = {"headers": {"X-Team": "vision"}}
    with Store(gcs_url) as store:
        store.experiment()
    assert sent[0]["X-Team"] == "vision"
