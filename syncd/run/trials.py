"""Tells the command's trials from others that lie in the same root."""

from syncd.capture.joining import JoinedView
from syncd.capture.scanner import Scanner
from syncd.capture.view import TrialView
from syncd.config.settings import Settings
from syncd.metrics import MetricsPipeline
from syncd.metrics.readers import describe


class CommandTrials:
    """Those written to since `since_ns`, when the command line was first run. By directory."""

    def __init__(
        self, settings: Settings, scanner: Scanner, metrics: MetricsPipeline, since_ns: int
    ) -> None:
        self._settings, self._scanner, self._metrics = settings, scanner, metrics
        self._since_ns = since_ns
        self._before = scanner.views
        self._without_logs: set[str] = set()
        self._known = {""} if settings.trial or self._with_runs() == [""] else set()

    def now(self) -> list[str]:
        """Less those whose own files have said how they ended, as in a sweep."""
        self._scanner.scan(full=True)
        views = self._scanner.views
        self._known |= {trial for trial in self._with_runs() if self._has_changed(views[trial])}
        if not self._known and (self._settings.to or self._settings.experiment):
            saving = [t for t, v in views.items() if v.with_checkpoints and self._has_changed(v)]
            self._without_logs.update(saving if len(saving) <= 1 else [""])
        trials = self._known | self._without_logs
        return sorted(t for t in trials if t in views and not self._has_ended(views[t]))

    def at_the_end(self) -> list[str]:
        """A command that has written neither log nor checkpoint gets the root's run."""
        return self.now() or ([] if self._known else [""])

    def _with_runs(self) -> list[str]:
        root, name = self._settings.root, self._settings.trial
        return [
            directory
            for directory, view in self._scanner.views.items()
            if self._metrics.plan(view.as_trial(root, name))
        ]

    def _has_changed(self, view: TrialView) -> bool:
        before = self._before.get(view.directory)
        files = dict(view.files())
        is_new = before is None or dict(before.files()) != files
        return is_new or any(stamp.mtime_ns >= self._since_ns for stamp in files.values())

    def _has_ended(self, view: TrialView) -> bool:
        description = describe(view.as_trial(self._settings.root))
        is_of_ray = description.trial_id is not None and not isinstance(view, JoinedView)
        is_one_of_many = is_of_ray or len(self._known & self._scanner.views.keys()) > 1
        return is_one_of_many and description.state in {"finished", "failed"}
