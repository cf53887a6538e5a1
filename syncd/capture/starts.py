"""What differs between two starts of one training."""

import re

_DATE = re.compile(
    r"(?<!\d)(20\d\d[-_.]?[01]\d[-_.]?[0-3]\d[-_T/ ]{0,2}[0-2]\d[-_.:h]?[0-5]\d([-_.:m]?[0-5]\d)?"
    r"|1[6-9]\d{8})(?!\d)"
    r"|(?<![^/])(20\d\d-?[01]\d-?[0-3]\d|(A2C|DDPG|DQN|PPO|SAC|TD3)_\d+)(?![^/])"
    r"|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d"
)
_OF_ONE_START = re.compile(
    r"resum|restor|attempt|checkpoint|ckpt|slice|requeue|slurm"
    r"|(?<![a-z])(load|(re)?start(ed|s)?|first|time(stamp)?|date|host(name)?|port|job|workers?|gpus?"
    r"|nodes?|dir|p?id|(local|global|node)_rank)(?![a-z])"
    r"|(^|/|max_|num_|total_|train_|global_|last_)(epoch|(time)?step|iter(ation)?)s?$",
    re.IGNORECASE,
)


def undated(text: str) -> str:
    """Without the dates, and the counts, that trainers put in the name of each start."""
    return _DATE.sub("\0", text)


def is_of_one_start(setting: str) -> bool:
    """Whether a resumed training may well have another value of this setting."""
    return bool(_OF_ONE_START.search(setting))
