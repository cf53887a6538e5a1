"""What the name of a file or directory says about a save."""

import functools
import re
from collections.abc import Callable, Collection
from functools import lru_cache

_remembered = lru_cache(maxsize=1 << 14)


def _words(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{words})(?![a-z])", re.IGNORECASE)


_NUMBER = re.compile(r"[0-9a-f]{8,}|\d+(?:\.\d+)?(?:e-\d+)?|(?<==)(?:nan|inf)")
_SIGN = re.compile(r"(?<=[=_-])-(?=#)")
_EXTENSION = re.compile(r"\.[a-z]+\d?$")
_STEP = re.compile(r"(?:steps?|iter(?:ation)?s?)[-_=]?(\d+)")
_EPOCH = re.compile(r"epochs?[-_=]?(\d+)")
_RAY_TRAIN_TIME = re.compile(r"checkpoint_(\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\.\d{3})")
_IDENTITY = re.compile(
    r"(?<![a-z])(?:(?:seed|fold|run|trial|exp|job|task|version)[-_=]?\d+"
    r"|agent[-_=]?\d\d?(?!\d))"  # a longer number after "agent" is its step
)
_SHARD = re.compile(r"(.*?)(\.data)?-\d{5}-of-(\d{5})(\.\w+)?")
_NO_STEP = re.compile(
    rf"{_IDENTITY.pattern}|(?<![a-z])(?:rank|shard|part|worker|size|node|gpu|[tpe]p|v)[-_=]?\d+"
    r"|\d{4}-\d\d-\d\d(?:[_t -]\d\d(?:[-:]?\d\d){1,2})?|20\d{6}[_t-]\d{4,6}"  # a node's clock
    r"|-\d{5}-of-\d{5}|(?=\d*[a-f])[0-9a-f]{16,}|\d*\.\d+e-?\d+|\d+\.\d+|\d+e-\d+"
)
# Glued to any other word, a number is a model's or a setting's: gpt2, resnet50, bs32.
_FREE_NUMBER = re.compile(
    r"(?:(?<![a-z\d])|(?<![a-z])(?:ckpt|checkpoint|chkpt|snapshot|save|model|weights|opt|optim"
    r"|optimizer|ema|ep|e|it))(\d+)(?!\d|[bmk](?![a-z]))"
)

OF_A_SIDE_FILE = _words(
    "samples|sample|latents?|preds?|predictions?|features?|cache|embeddings?|activations|logits"
    "|evals?|evaluation|results?|metrics|scores?|rollouts?|images?|videos?|plots?|logs?"
)
"""What a trainer writes for people or for other programs, and does not load to go on."""

OF_A_BEST = _words("best|top")
OF_A_WHOLE_STATE = _words("checkpoint|ckpt|chkpt|snapshot|last|latest")
OF_TRAINING_STATE = _words("optim|optimizers?|opt|scheduler|(?:train(?:ing|er)?|recipe)_state")
OF_A_PART = _words(
    "optim|optimizers?|opt|scheduler|scaler|rng|random|sampler|dataloader|buffer|vecnormalize"
    "|meta|ema"
)
OF_A_MODEL = _words("model|weights|policy|net|actor|steps?|iter|iteration|epoch")
OF_A_SIGN = re.compile(
    r"(?:^|[-_.])(?:incomplete|unfinished|in[-_]?progress)$|^\.(?:saving|writing)$", re.IGNORECASE
)
"""A file that exists only while a save is under way."""


@_remembered
def without_numbers(name: str) -> str:
    """As in "epoch=3-loss=0.25.ckpt", which gives "epoch=#-loss=#.ckpt"."""
    return _SIGN.sub("", _NUMBER.sub("#", name))


def identity_in(name: str) -> str:
    """The numbers that tell one training from another, such as "seed42"."""
    return " ".join(_IDENTITY.findall(name.lower()))


@_remembered
def pattern_of(name: str) -> str:
    """What the names of one series share."""
    return without_numbers(name) + identity_in(name)


@_remembered
def step_in(name: str) -> int | None:
    """The number that is called step, else epoch, else the largest that stands free."""
    stem = _EXTENSION.sub("", name.lower())
    if found := _STEP.search(stem) or _EPOCH.search(stem) or _RAY_TRAIN_TIME.match(stem):
        step: int | None = int(re.sub(r"\D", "", found[1]))
    else:
        step = max(map(int, _FREE_NUMBER.findall(_NO_STEP.sub("#", stem))), default=None)
    return step if step is None or step < 2**63 else None


def label_in(name: str) -> str:
    """What the name calls its step: "step", "epoch", or nothing."""
    name = name.lower()
    return "step" if _STEP.search(name) else "epoch" if _EPOCH.search(name) else ""


def epoch_in(name: str) -> int:
    """0 if there is none. It orders a series whose step starts again in each epoch."""
    return int(found[1]) if (found := _EPOCH.search(name.lower())) else 0


@_remembered
def counters_in(name: str) -> tuple[int, ...]:
    """All whole numbers that might be a step."""
    stem = _NO_STEP.sub("#", _EXTENSION.sub("", name.lower()))
    return tuple(int(digits) for digits in re.findall(r"\d+", stem) if len(digits) < 19)


def shard_in(name: str) -> tuple[str, int, bool] | None:
    """Of "model-00001-of-00004.bin": the prefix, the total, and whether it needs PREFIX.index."""
    found = _SHARD.fullmatch(name)
    return (found[1], int(found[3]), bool(found[2])) if found else None


class Shared(frozenset[str]):
    """Names that each of many directories is asked about, so `any_is` remembers its answers."""

    @functools.cached_property
    def answers(self) -> dict[object, bool]:
        return {}


def any_is(test: Callable[[str], object], names: Collection[str]) -> bool:
    answers = names.answers if isinstance(names, Shared) else {}
    if test not in answers:
        answers[test] = any(map(test, names))
    return answers[test]
