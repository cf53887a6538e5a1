import pytest

from syncd.base.redaction import is_secret_name, is_secret_setting, redact, redact_setting
from syncd.errors import SyncdError


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://user:{}@db/mlflow",
        "mlflow://x?uri=https%3A%2F%2Fuser%3A{}%40host",
        "https://host/blob?sv=1&sig={}&se=2",
        "mlflow://x?uri=http://host?token={}",
        "AWS_SECRET_ACCESS_KEY={} failed",
        "AccountName=lab;AccountKey={};",
        "Authorization: Bearer {}",
    ],
)
def test_only_the_secret_is_masked(form):
    assert redact(form.format("hunter2hunter2")) == form.format("***")
    assert str(SyncdError(form.format("hunter2hunter2"))) == form.format("***")


@pytest.mark.parametrize("text", ["s3://bucket/a:b@c", "lr=0.1,max_tokens=5", "http://host:80/x"])
def test_other_text_stays(text):
    assert redact(text) == text


def test_hyperparameters_are_not_taken_for_secrets():
    assert all(map(is_secret_name, ["hf_token", "wandbApiKey", "db.password"]))
    assert not any(map(is_secret_name, ["max_tokens", "tokenizer", "pad_token", "pad_token_id"]))


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("train --api-key hunter2 --lr 1", "train --api-key *** --lr 1"),
        ("train -v --password 'two words' x", "train -v --password *** x"),
        ("train --use-auth --hf_token  hunter2", "train --use-auth --hf_token  ***"),
        ('DB_PASS="a b" OPENAI_KEY=c train', "DB_PASS=*** OPENAI_KEY=*** train"),
        ('{"api_key": "hunter2", "lr": "1"}', '{"api_key": ***, "lr": "1"}'),
        ("use sk-proj-" + "a1" * 12, "use ***"),
        ("s3://a:hunter2@c", "s3://a:***@c"),
        ("train --max-tokens 5 --metric-key loss", "train --max-tokens 5 --metric-key loss"),
    ],
)
def test_secrets_within_a_setting_are_masked(text, masked):
    assert redact_setting(text) == masked


def test_a_key_or_a_pass_is_a_secret_by_its_name_or_its_value():
    assert all(map(is_secret_setting, ["env/ACME_KEY", "openaiKey", "DB_PASS", "smtp.pw"]))
    assert is_secret_setting("judge_key", "9f8e7d6c5b4a39281706")
    plain = ["metric_key", "key", "forward_pass", "pass@1", "bypass", "cls_pw", "num_key_heads"]
    assert not any(is_secret_setting(name, "eval/top1_accuracy_ema") for name in plain)


def test_the_masking_that_a_jobs_fingerprint_depends_on_stays():
    assert redact("OPENAI_KEY=a --api-key b") == "OPENAI_KEY=a --api-key b"
    assert not is_secret_name("--db-pass")
