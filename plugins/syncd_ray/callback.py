"""Tune's hooks, and what may be pickled of them."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

from ray.tune import Callback
from ray.tune.experiment import Trial

from syncd import redact
from syncd.errors import UsageError
from syncd_ray import private
from syncd_ray.cluster.filesystem import place_of
from syncd_ray.cluster.sweep import ClusterSweep, refuse_to_bury
from syncd_ray.options import Options
from syncd_ray.tune import identity, states
from syncd_ray.tune.catching_up import catch_up
from syncd_ray.tune.sigterm import Sigterm
from syncd_ray.tune.sweep import Sweep

if TYPE_CHECKING:
    from syncd.status import Status

_live: ContextVar[list["SyncdCallback"]] = ContextVar("live")
"""The script's callbacks, while `Tuner.restore` unpickles those of an earlier driver."""

_gathering: dict[int, "SyncdCallback"] = {}
"""The first of our callbacks in each loop whose daemon has not started, by its list of trials."""

_open: dict[str, Sweep] = {}
"""By Ray's path of the experiment."""


class SyncdCallback(Callback):  # type: ignore[misc]
    """Snapshots a sweep to the store `to`, and sends each trial to the trackers `track`.

    They default to `SYNCD_TO` and `SYNCD_TRACK`. `working_dirs=False` leaves the trials' working
    directories out of the snapshots. Further arguments are options of `syncd watch`, such as
    `interval`. A wrong one raises `SyncdError` before any trial trains; no later failure does.
    """

    def __init__(
        self,
        to: str | os.PathLike[str] | None = None,
        track: str | Sequence[str] | None = None,
        *,
        working_dirs: bool = True,
        **options: Any,
    ) -> None:
        self._configure(Options.of(to, track, working_dirs=working_dirs, daemon=options))

    def _configure(self, options: Options, secrets: Mapping[str, str] | None = None) -> None:
        self.status: Status | None = None
        """What is safe and what is not, once the sweep has ended."""

        self._options = options
        self._secrets = dict(secrets or {})
        """Environment variables, which no pickle gets."""

        self._is_masked = False
        self._joined: Options | None = None
        self._followers: list[SyncdCallback] = []
        self._trials: list[Trial] | None = None
        self._sweep: Sweep | None = None
        self._is_new = False
        self._surplus: list[str] = []
        self._sigterm: Sigterm | None = None

    @property
    def to(self) -> str | None:
        return self._options.to

    @property
    def _experiment(self) -> str | None:
        return self._options.daemon.get("experiment")

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its callbacks into `tuner.pkl`, which is stored."""
        options = self._options
        masked = dataclasses.replace(
            options, to=options.to and redact(options.to), track=tuple(map(redact, options.track))
        )
        return _unpickle, (type(self), masked, self._is_masked or masked != options)

    def __deepcopy__(self, _: object) -> Self:
        twin = type(self).__new__(type(self))
        twin._configure(self._options, self._secrets)
        twin._is_masked = self._is_masked
        return twin

    def setup(self, *_: Any, **__: Any) -> None:
        if self._is_masked:
            raise UsageError(
                "the callback's URLs held a secret, which tuner.pkl does not keep",
                "resume with syncd_ray.restore_or_start, which uses the script's own callback",
            )
        os.environ.update(self._secrets)
        self.status, self._trials, self._sweep, self._followers = None, None, None, []
        self._joined = self._complete(self._options)
        self._joined.check()

    def _complete(self, options: Options) -> Options:
        """Fill in what only the driver's environment can tell."""
        return options

    def on_step_begin(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        if self._trials is None:
            self._join(trials)
            if trials:
                with contextlib.suppress(OSError):  # which costs only space in the store
                    states.unstage(trials[0])

    def _join(self, trials: list[Trial]) -> None:
        """Our first callback in a sweep does the work of all, so that there is one daemon."""
        self._trials = trials  # which also keeps its id from being used again
        self._is_new = not trials  # Tune makes none before its first step
        leader = _gathering.setdefault(id(trials), self)
        if leader is not self and leader._joined and self._joined:
            leader._joined, self._joined = leader._joined.joined(self._joined), None
            leader._followers.append(self)
        if self.to:
            # Now, before Ray writes a state that would pass for the sweep's newest.
            options, leader._joined = leader._joined, None  # so that a refusal starts no daemon
            identity.check_store(self.to, private.Controller.running().name, trials)
            leader._joined = options
        self._surplus = catch_up(trials) if leader is self and trials else []

    def on_step_end(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        if sweep := self._opened(trials):
            sweep.poll()

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        if sweep := self._opened(trials):
            sweep.start(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        if self._sweep:
            self._sweep.add_result(trial, result)

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Any, **_: Any
    ) -> None:
        if self._sweep:
            self._sweep.end_save(trial, checkpoint)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        if sweep := self._opened(trials):
            sweep.fail(trial)

    def on_experiment_end(self, trials: list[Trial], **_: Any) -> None:
        # A restored sweep that had finished takes no step, and may still have rows to send.
        if self._trials is None:
            self._join(trials)
        sweep, self._sweep = self._opened(trials), None
        _gathering.pop(id(trials), None)
        sigterm, self._sigterm = self._sigterm, None
        if sigterm and not sigterm.has_come:  # this last pass has no limit, and must not hold one
            sigterm.release()
        if sweep:
            with sweep.guard("make the last pass"):
                status = sweep.close()
                for callback in (self, *self._followers):
                    callback.status = status
            _open.pop(trials[0].remote_experiment_path, None)
        if sigterm:
            sigterm.release()

    def _opened(self, trials: list[Trial]) -> Sweep | None:
        """`setup` is told no path, so the daemon starts when Tune has made the first trial."""
        if self._joined and trials:
            options, self._joined = self._joined, None
            _gathering.pop(id(trials), None)
            experiment = trials[0].remote_experiment_path
            if abandoned := _open.pop(experiment, None):  # a KeyboardInterrupt skips the last hook
                abandoned.abandon()
            place = place_of(trials[0].storage.storage_filesystem)
            if place and self._is_new:
                refuse_to_bury(place, trials[0])
            sweep = ClusterSweep(options, trials, place) if place else Sweep(options, trials)
            sweep.open(self._surplus)
            self._sweep = _open[experiment] = sweep
            self._sigterm = Sigterm(sweep.hurry)
            sweep.listen_for_a_notice()
        return self._sweep


@contextlib.contextmanager
def standing_in(callbacks: Sequence[SyncdCallback]) -> Iterator[None]:
    """In this block, a pickled callback comes back as the next of these that has its class."""
    token = _live.set(list(callbacks))
    try:
        yield
    finally:
        _live.reset(token)


def _unpickle(kind: type[SyncdCallback], options: Options, is_masked: bool) -> SyncdCallback:
    for callback in (live := _live.get([])):
        if type(callback).__qualname__ == kind.__qualname__:
            live.remove(callback)
            return callback
    callback = kind.__new__(kind)
    callback._configure(options)
    callback._is_masked = is_masked
    return callback
