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

_SERVICE_SECRET = re.compile(
    r"(^|_)(open_?ai|anthropic|claude|gemini|google|azure|aws|gcp|s3|hf|hugging_?face|cohere|mistral"
    r"|groq|together|openrouter|deepseek|comet|neptune|kaggle|github|slack|ssh|auth|app|client"
    r"|master|signing|subscription|service)_?keys?(_?[0-9]+)?$"
    r"|(^|_)(api_?keys|passwords|pgpassword|(api|auth|access|hf)token|webhook(_url)?)$"
)
_PASS = re.compile(r"(^|_)(db)?(pass|pw)$")
_PASS_OF_A_MODEL = re.compile(
    r"(^|_)(forward|backward|fwd|bwd|first|second|last|single|multi|one|two|per|num|n|low|high"
    r"|band|tests?|cls|obj)_(pass|pw)$"
)
_KEY = re.compile(r"(^|_)key$")
_VARIABLE = re.compile(r"[A-Z0-9_]+_KEY")
_RANDOM = re.compile(r"(?=.*[A-Za-z0-9]{16})(?=.*[0-9])(?=.*[A-Za-z])[\w+/=-]{16,500}")
_ISSUED_TOKEN = re.compile(
    r"(?<![\w-])(sk-(?=[\w-]{0,40}[A-Za-z0-9]{20})[\w-]+|(hf|gh[pousr])_[A-Za-z0-9]{30,})"
)
_VALUE = r"""\"[^"]*\"|'[^']*'|[^\s&;'"]+"""
_NAMED_VALUE = re.compile(
    r"(?<![\w.-])(--?(?P<option>\w[\w.-]*)[ \t]+(?!--)|(?P<variable>[\w.-]+)="
    rf"""|(?P<field>[\w.-]+)["']: ?(?=["']))(?=(?P<value>{_VALUE}))"""
)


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


# A job is known by a hash of its command line as the functions above mask it, so they cannot get
# stricter without running finished jobs again. What goes to a tracker passes those below.


def is_secret_setting(name: str, value: object = None) -> bool:
    """As `is_secret_name`, and also for `OPENAI_KEY` or `DB_PASS`, but not for `metric_key`."""
    words = _WORD_BOUNDARY.sub("_", name).lower().strip("_")
    if is_secret_name(name) or _SERVICE_SECRET.search(words):
        return True
    if _PASS.search(words):
        return not _PASS_OF_A_MODEL.search(words)
    if not _KEY.search(words):
        return False
    is_variable = _VARIABLE.fullmatch(name.rpartition("/")[2])
    return bool(is_variable or (isinstance(value, str) and _RANDOM.fullmatch(value)))


def redact_setting(text: str) -> str:
    """As `redact`, and also for the options of a command line, JSON as text, and known tokens."""
    text = _ISSUED_TOKEN.sub(MASK, text)
    for found in reversed(list(_NAMED_VALUE.finditer(text))):
        name, value = found["option"] or found["variable"] or found["field"], found["value"]
        if is_secret_setting(name, value.strip("'\"")):
            # Matches overlap, so the value may have been masked in part since it was found.
            text = text[: found.end()] + re.sub(f"^({_VALUE})", MASK, text[found.end() :])
    return redact(text)
