import pytest

from syncd.base.redaction import is_secret_name, redact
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
