"""Writes down what happens to one trial."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray.tune.experiment import Trial

from syncd.metrics import State
from syncd_ray import media
from syncd_ray.files import Exploit, Facts, Results, read_facts, write_facts
from syncd_ray.log import Once
from syncd_ray.markers import Marker
from syncd_ray.options import Options
from syncd_ray.plain import plain
from syncd_ray.tune.configs import leaves

_EXPLOITS_IN_NOTES = 60  # MLflow cuts notes at 5,000 characters


class Recorder:
    """Any method may raise `OSError`. The next call then makes up for what was not written."""

    def __init__(self, trial: Trial, directory: Path, options: Options, once: Once) -> None:
        self.trial = trial
        self.directory = directory
        self.results = Results(directory)
        earlier = read_facts(directory)
        self.facts = earlier or Facts(
            trial.trial_id, str(trial), "paused", group=trial.experiment_dir_name
        )
        self.is_current = earlier is not None
        """Whether the file of facts says what `facts` does."""

        self._options = options
        self._once = once
        self._iteration: int = trial.last_result.get("training_iteration", 0)
        self._news: dict[str, Any] = {}
        self._last: dict[str, Any] | None = None

    @property
    def marker(self) -> Marker | None:
        """For a checkpoint of the last result."""
        config = leaves(self.facts.config)
        mutated = {name: config[name] for name in self.facts.mutated if name in config}
        return Marker(self._last, mutated) if self._last else None

    def set_state(self, state: State) -> None:
        if state != self.facts.state or not self.is_current:
            self.facts.state = state
            self._save()

    def start(self, donor: Trial | None) -> None:
        """`donor` is the other trial whose checkpoint this one starts from."""
        if donor:
            self._note_exploit(donor)
        config = plain(self.trial.config)
        old, new = leaves(self.facts.config), leaves(config)
        changed = (name for name in old.keys() & new.keys() if old[name] != new[name])
        self.facts.config, self.facts.mutated = config, sorted({*self.facts.mutated, *changed})
        self.facts.state = "running"
        self._save()

    def add(self, result: Mapping[str, Any]) -> None:
        # Not `trial.config`: at an exploit that is the new one already.
        config = plain(result.get("config", {}))
        metrics = {key: value for key, value in result.items() if key != "config"}
        self._last = last = plain(metrics, self._save_media)
        row = last | self._curves(config) | self._news
        self._iteration, self._news = row.get("training_iteration", 0), {}
        self.results.append(row | {"config": config})

    def catch_up(self) -> None:
        if not self.is_current or self.results.unwritten:
            self._save()

    def _save(self) -> None:
        self.is_current = False
        self.facts.config = self.facts.config or plain(self.trial.config)
        self.directory.mkdir(parents=True, exist_ok=True)
        write_facts(self.directory, self.facts)
        self.results.flush()  # its presence keeps the daemon from reading Ray's own logs
        self.is_current = True

    def _note_exploit(self, donor: Trial) -> None:
        trial, exploits = self.trial, self.facts.exploits
        cloned = f"{donor.trial_id} {Path(trial.checkpoint.path).name} {trial.experiment_tag}"
        key = hashlib.sha256(cloned.encode(errors="replace")).hexdigest()[:12]
        if exploits and exploits[-1].key == key:
            return
        reached = int(trial.latest_checkpoint_result.metrics.get("training_iteration", 0))
        exploits.append(Exploit(int(self._iteration), str(donor), reached, key))
        self._news = {
            "exploit/iteration": self._iteration,
            "exploit/donor": str(donor),
            "exploit/donor_iteration": reached,
        }
        self.facts.notes = "\n".join(
            f"- After iteration {e.iteration}: cloned {e.donor} at iteration {e.donor_iteration}"
            for e in exploits[-_EXPLOITS_IN_NOTES:]
        )

    def _curves(self, config: dict[str, Any]) -> dict[str, Any]:
        """The searched hyperparameters. The daemon adds any other once it changes."""
        searched = self.trial.evaluated_params
        return {
            f"config/{key}": value
            for key, value in leaves(config).items()
            if isinstance(value, int | float) and (self._options.log_config or key in searched)
        }

    def _save_media(self, value: Any) -> str | None:
        try:
            return media.save(value, self.directory, self._options.media)
        except Exception as error:  # noqa: BLE001 - the row's other values must not be lost
            self._once.warn(f"a {type(value).__name__} in a result is left out: {error}")
            return None
