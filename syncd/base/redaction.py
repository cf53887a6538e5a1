"""Keeps secrets out of logs, messages, trackers and the store's metadata."""

import re

MASK = "***"

# "token" must end the name: max_tokens, tokenizer and pad_token_id are hyperparameters.
_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|password|passwd|pwd|passphrase|credentials?|authorization|signature)(_|$)"
    r"|(^|_)(api|access|account|private|secret|license|wandb|encryption)_?key(_|$)"
    r"|(^|_)(sig|token|auth|connection_string)$"
)
_VOCABULARY_TOKEN = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|end|stop|special|image|video|per|first|next)_token$"
)
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")
_URL_USER = re.compile(r"(?<=://)([^/\s:@]*):[^/\s]*@")
_ENCODED_URL_USER = re.compile(r"(?i)(?<=%3A%2F%2F)([\w.~+-]*)%3A[^\s&]{0,500}%40")
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=(?=([^\s&;'\"]+))")
_AUTHORIZATION = re.compile(r"\b(Bearer|Basic) [\w.~+/=-]{12,}")


def is_secret_name(name: str) -> bool:
    """Whether a setting with this name is likely to hold a credential."""
    words = _WORD_BOUNDARY.sub("_", name).lower().strip("_")
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY_TOKEN.search(words)


def redact(text: str) -> str:
    """Mask passwords in URLs, `secret=value` pairs and authorization headers."""
    text = _URL_USER.sub(rf"\1:{MASK}@", text)
    text = _ENCODED_URL_USER.sub(rf"\1%3A{MASK}%40", text)
    text = _AUTHORIZATION.sub(rf"\1 {MASK}", text)
    # Values can hold further pairs (a URL in a query), so matches overlap. Going from the right
    # keeps the earlier offsets valid.
    for pair in reversed(list(_ASSIGNMENT.finditer(text))):
        if is_secret_name(pair[1]):
            text = text[: pair.end()] + re.sub(r"^[^\s&;'\"]+", MASK, text[pair.end() :])
    return text
