"""What a path says about a log: whether to trust it, its prefix and its attempt."""

import re

from syncd.capture.offline_runs import is_slice

_TRACKER_FOLDERS = frozenset({"wandb", "mlruns", "mlartifacts"})
_DATA_FOLDER = re.compile(r"data|datasets?|predictions?|preds|samples|generations|completions")
_DATA_NAME = re.compile(
    r"(?<![a-z])(dataset|predictions?|preds?|submission|samples|generations|completions|labels"
    r"|annotations|prompts|rollouts|trajectories)(?![a-z])"
)
_LOG_STEM = re.compile(r"((train|training|val|eval)[_-])?(metrics|log|logs|history|progress)")
_CHECKPOINT_FOLDER = re.compile(r"(tmp-)?(checkpoint|ckpt|global_step)[_-]?\d.*")
_NEUTRAL_FOLDER = re.compile(
    r"(\w+[_-])?(logs?|tb|tensorboard)|runs?|metrics|events|summar(y|ies)|outputs?|results|csv"
    r"|checkpoints?|ckpts?|weights|(saved_)?models"
)
_VERSION_FOLDER = re.compile(r"version_\d+")
_ATTEMPT_FOLDER = re.compile(
    r"version_\d+"
    r"|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d(_.*)?"  # Dec25_07-06-27_host
    r"|\d{4}-?\d\d-?\d\d([_T-]\d\d[-:]?\d\d[-:]?\d\d)?|\d\d-\d\d-\d\d"
    r"|(A2C|DDPG|DQN|PPO|SAC|TD3)_\d+"
)
_APART_IN_NAME = re.compile(
    r"(?<![a-z])(validation|valid|val|evaluation|eval|test|(?:rank|worker)[_-]?0*[1-9]\d*)(?![a-z])"
)
_WORD = re.compile(r"[^\W\d_][^\W_]*(?:[_-][0-9]{1,3}(?![^\W_]|-[0-9]))?")
_NEUTRAL_WORD = re.compile(
    r"(train(ing|er)?|metrics?|logs?|history|progress|results?|scalars|stats|state|out(put)?|run"
    r"|syncd|rank|worker|part|attempt|restart|resumed?|old|new|prev(ious)?|bak|backup|copy|final"
    r"|rotated|v|t)[_-]?[0-9]*"
)
_TIME_OR_HASH = re.compile(
    r"[0-9]{4}-?[0-9]{2}-?[0-9]{2}t[0-9:-]+z?|(?<![a-z0-9])(?=[a-f]*[0-9])[0-9a-f]{6,}(?![a-z0-9])"
)


def file_name(path: str) -> str:
    return path.rpartition("/")[2]


def is_tracker_copy(path: str) -> bool:
    """Whether a tracker's SDK wrote this file, and so has its rows already."""
    return not _TRACKER_FOLDERS.isdisjoint(path.split("/")[:-1]) and not is_offline_log(path)


def is_offline_log(path: str) -> bool:
    """Whether a file may be W&B's log of an offline run. Its folder may be the trial itself."""
    folder, _, name = path.rpartition("/")
    return name.endswith(".wandb") and (not folder or is_slice(folder))


def is_in_checkpoint(path: str) -> bool:
    return any(map(_CHECKPOINT_FOLDER.fullmatch, path.split("/")[:-1]))


def is_named_as_log(path: str) -> bool:
    """Whether the name alone, like `metrics.csv`, shows that a file is a log."""
    stem, _, extension = file_name(path).lower().rpartition(".")
    return extension in {"csv", "tsv", "jsonl", "ndjson"} and bool(_LOG_STEM.fullmatch(stem))


def is_table(path: str) -> bool:
    return path.lower().endswith((".csv", ".tsv", ".jsonl", ".ndjson"))


def is_named_as_data(path: str) -> bool:
    """Whether a table holds examples or predictions, whatever its columns."""
    *folders, name = path.lower().split("/")
    if not is_table(name) or is_named_as_log(name):
        return False
    in_data_folder = bool(folders and _DATA_FOLDER.fullmatch(folders[-1]))
    return in_data_folder or bool(_DATA_NAME.search(name))


def is_named_as_examples(path: str) -> bool:
    """The same, for a JSON file."""
    return is_named_as_data(f"{path.rpartition('.')[0]}.jsonl")


def prefix(path: str) -> str:
    """What goes before the keys of a file. Row ids depend on it, so it can never change."""
    *folders, name = path.split("/")
    if is_offline_log(path):
        folders, name = [folder for folder in folders[:-1] if folder != "wandb"], ""
    parts = [
        folder
        for folder, child in zip(folders, [*folders[1:], ""], strict=False)
        if not (
            _NEUTRAL_FOLDER.fullmatch(folder.lower())
            or _ATTEMPT_FOLDER.fullmatch(folder)
            or _CHECKPOINT_FOLDER.fullmatch(folder)
            or _VERSION_FOLDER.fullmatch(child)  # Lightning's <logger name>/version_N
        )
    ]
    if "tfevents" not in name:  # Their names hold a host name.
        parts += [word for word in _APART_IN_NAME.findall(name.lower()) if word not in parts]
    return "".join(f"{part}/" for part in parts).encode(errors="replace").decode()


def subject(path: str) -> str:
    """What a log's name says it is about: "actor" for `actor_log.csv`, "" for `metrics.1.csv`.

    Copies, rotated parts and the logs of later starts have the same. It can never change.
    """
    name = file_name(path).lower()
    if "tfevents" in name or is_offline_log(path):
        return ""
    stem = _TIME_OR_HASH.sub("", name.rpartition(".")[0] or name)
    words = _WORD.findall(_APART_IN_NAME.sub("", stem))
    return "_".join(word for word in words if not _NEUTRAL_WORD.fullmatch(word))


def attempt_group(path: str) -> str:
    """The folders of a path that a trainer makes anew at each start."""
    folders = path.split("/")[:-1]
    own = folders[-1:] if is_offline_log(path) else []
    return "/".join([*filter(_ATTEMPT_FOLDER.fullmatch, folders), *own])


def natural_order(path: str) -> list[str | int]:
    """A sort key that puts `version_2` before `version_10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))]


def start_time(path: str) -> int:
    """When an event file was opened, by its name; 0 for any other file."""
    seconds = re.search(r"\.tfevents\.([0-9]+)", file_name(path))
    return int(seconds[1]) if seconds else 0
