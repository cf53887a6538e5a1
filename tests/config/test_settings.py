import pytest

from syncd.config.settings import OPTIONS, Settings
from syncd.config.sources import gather, variable_of
from syncd.errors import UsageError


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def settings(toml="", **flags):
        (tmp_path / "syncd.toml").write_bytes(toml if isinstance(toml, bytes) else toml.encode())
        return Settings.of(".", gather(flags))

    return settings


def test_flags_win_then_variables_then_the_file(settings, monkeypatch):
    monkeypatch.setenv("SYNCD_INTERVAL", "2m")
    monkeypatch.setenv("SYNCD_SETTLE", "5")
    monkeypatch.setenv("SYNCD_EXCLUDE", "*.a, *.b")
    monkeypatch.setenv("SYNCD_GRACE", "")
    got = settings('interval = 1\nsettle = 1\ngrace = "1m"\ntrials = "*"', settle="7", trial="t")
    assert (got.settle, got.interval, got.grace) == (7, 120, 60)
    assert (got.exclude, got.trial, got.trials) == (("*.a", "*.b"), "t", ())


@pytest.mark.parametrize("name", OPTIONS)
def test_every_setting_is_a_flag_a_variable_and_a_key(settings, monkeypatch, name):
    texts = {"log_format": "json", "bandwidth": "1MB/s", "memory": "1GB", "nodes": "2"}
    texts |= {"compress": "on", "parse": "auto", "spot": "aws", "spot_endpoint": "http://127.0.0.1"}
    texts |= {"resume": "strict"}
    text = texts.get(name, "1")
    needs = {
        "node_rank": ("NODES", "2"),
        "spot_endpoint": ("SPOT", "aws"),
        "stall": ("NOTIFY", "x"),
    }
    if needed := needs.get(name):
        monkeypatch.setenv(f"SYNCD_{needed[0]}", needed[1])
    by_flag = settings(**{name: text})
    assert by_flag != settings()
    assert settings(f'{name.replace("_", "-")} = "{text}"') == by_flag
    monkeypatch.setenv(variable_of(name), text)
    assert settings() == by_flag


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(settings, encoding, ending):
    got = settings(f'Experiment = "\u00e9t\u00e9"{ending}keep = "all"{ending}'.encode(encoding))
    assert (got.experiment, got.keep) == ("\u00e9t\u00e9", None)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("intervall = 3", "did you mean interval?"),
        ('log_format = "jsno"', "did you mean json?"),
        ('interval = "soon"', "interval in syncd.toml cannot be 'soon'"),
        ("interval = 30s", 'interval = "30s"'),
        ("[syncd]\nkeep = 3", "under no heading"),
        ("keep-within = 1\nkeep_within = 2", "twice"),
        ("to = \u201cstore\u201d", "straight quotes"),
        ("```toml\nkeep = 3\n```", "backticks"),
        ("keep\u00a0= 3", "U+00A0"),
        (r'to = "C:\Users"', "single quotes"),
        (b'to = "\xe9"', "save it as UTF-8"),
    ],
)
def test_a_wrong_file_is_told_with_its_remedy(settings, toml, message):
    with pytest.raises(UsageError) as raised:
        settings(toml)
    assert message in str(raised.value)


def test_a_mistyped_variable_gets_a_warning(settings, monkeypatch, caplog):
    monkeypatch.setenv("SYNCD_INTERVALL", "1")
    monkeypatch.setenv("SYNCD_SERVICE_HOST", "x")
    assert settings().interval == 30
    assert caplog.messages == ["SYNCD_INTERVALL is not a setting; did you mean SYNCD_INTERVAL?"]


@pytest.mark.parametrize("url", ["s3://b/x", "s3:/b/x", "s3//b/x"])
def test_paths_are_relative_to_the_file_but_a_url_never_becomes_one(tmp_path, url):
    (tmp_path / "job.toml").write_text(f'to = "{url}"\nstate = "state"')
    assert gather({}, tmp_path / "job.toml") == {"to": url, "state": str(tmp_path / "state")}
