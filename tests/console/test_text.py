import pytest
from hypothesis import given
from hypothesis import strategies as st

from syncd.base.redaction import redact_setting
from syncd.console.masking import Masker
from syncd.console.screen import LONGEST_LINE, Screen
from syncd.console.transcript import SEGMENT_BYTES, SEGMENTS, TextWriter, Transcripts


def shown(*pieces):
    screen = Screen()
    return [line for piece in pieces for line in screen.feed(piece)] + screen.finish()


@pytest.mark.parametrize(
    ("written", "lines"),
    [
        ("a\n\n\tb\r\nc", ["a", "", "\tb", "c"]),
        ("\r 1%\r 50%\r100%\ndone\n", ["100%", "done"]),
        ("\r1/9\r   \r{'loss': 1}\n\r2/9", ["{'loss': 1}", "2/9"]),
        ("1/9\b\b\b2/9\x1b[1G3/9\n", ["3/9"]),
        ("\x1b[1;31mred\x1b[0m\x1b[K \x1b]0;title\x07\x1b[?25lbell\x07\x00\x9b\n", ["red bell"]),
        ("x" * 3 * LONGEST_LINE + "\ny\n", ["x" * LONGEST_LINE + " [syncd: line cut]", "y"]),
    ],
    ids=range(6),
)
def test_lines_are_what_a_terminal_would_keep_however_they_arrive(written, lines):
    assert shown(written) == lines
    assert shown(*written) == lines


@pytest.mark.parametrize(
    "update", ["\router {0}\n\rinner {0}\x1b[A", "\r\x1b[2K\x1b[1A\x1b[2Kouter {0}\ninner {0}"]
)
def test_several_bars_do_not_swell_the_text(update):
    lines = shown(*"".join(map(update.format, range(200))))
    assert len(lines) <= 4
    assert lines[-2:] == ["outer 199", "inner 199"]


def test_lines_are_not_held_for_bars_that_have_ended():
    screen = Screen()
    assert screen.feed("a\nb\x1b[A\n\nTraceback\n") == ["a", "b"]
    assert screen.age() + screen.age() == ["Traceback"]


@pytest.mark.parametrize(
    "line",
    ["--api-key s3cr3t-value", "password: s3cr3t-value", "{'hf_token': 's3cr3t-value'}",
     "https://me:s3cr3t-value@host/x", "Authorization: Bearer s3cr3t-value", "bare from-the-env"],
)  # fmt: skip
def test_secrets_are_masked(line):
    masked = Masker({"WANDB_API_KEY": "from-the-env"}).mask(f"İ before\n{line}\nafter")
    assert masked.startswith("İ before\n")
    assert masked.endswith("\nafter")
    assert "s3cr3t" not in masked
    assert "from-the-env" not in masked


def test_what_is_no_secret_stays(tmp_path):
    text = f"tokens/s: 512 max_tokens=20 loss per token: 1.5 metric_key: loss in {tmp_path}"
    assert Masker({"PWD": str(tmp_path), "HOME": "max_tokens"}).mask(text) == text


NAMES = (
    "secret password passwd pwd passphrase credentials authorization signature apiKey sig token "
    "auth connection_string OPENAI_KEY webhook_url DB_PASS db_pw hftoken loss"
)
FORMS = ["{}=v4lue", "--{} v4lue", '"{}": "v4lue"', "x://{}:v4lue@h", "x%3A%2F%2F{}%3Av%40h",
         "{} Basic " + "a" * 12, "{} sk-" + "a" * 20, "{} ghp_" + "a" * 30]  # fmt: skip


@given(st.sampled_from(NAMES.split()), st.sampled_from(FORMS))
def test_the_quick_search_misses_nothing_that_is_masked_elsewhere(name, form):
    assert Masker({}).mask(form.format(name)) == redact_setting(form.format(name))


def test_a_transcript_keeps_its_start_and_its_end(tmp_path):
    transcripts = Transcripts(tmp_path)
    transcript = transcripts.begin(1, 0)
    text = b"".join(b"%0999d\n" % number for number in range(15_000))
    TextWriter(transcripts.directory(transcript)).write(text[:2_000_000])
    TextWriter(transcripts.directory(transcript)).write(text[2_000_000:])
    assert sum(transcripts.sizes(transcript).values()) <= SEGMENTS * SEGMENT_BYTES
    starts, offset = [], 0
    while (found := transcripts.read(transcript, offset))[1]:
        starts.append(found[0])
        offset = found[0] + len(found[1])
        assert found[1] == text[found[0] : offset]
    assert (starts[0], len(starts), offset) == (0, SEGMENTS, len(text))
