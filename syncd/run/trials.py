"""Tells the command's trials from others that lie in the same root."""

from syncd.capture.view import TrialView
from syncd.daemon.components import Components
from syncd.metrics.readers import describe


class CommandTrials:
    """Those written to since `since_ns`, when the command line was first run. By directory."""

    def __init__(self, parts: Components, since_ns: int) -> None:
        self._components = parts
        self._since_ns = since_ns
        self._before = parts.scanner.views
        self._known = {""} if parts.settings.trial or self._with_runs() == [""] else set()

    def now(self) -> list[str]:
        """Less those whose own files have said how they ended, as in a sweep."""
        self._components.scanner.scan(full=True)
        views = self._components.scanner.views
        self._known |= {trial for trial in self._with_runs() if self._has_changed(views[trial])}
        return sorted(t for t in self._known if t in views and not self._has_ended(views[t]))

    def _with_runs(self) -> list[str]:
        parts, root = self._components, self._components.settings.root
        return [
            directory
            for directory, view in parts.scanner.views.items()
            if parts.metrics.plan(view.as_trial(root, parts.settings.trial))
        ]

    def _has_changed(self, view: TrialView) -> bool:
        before = self._before.get(view.directory)
        files = dict(view.files())
        is_new = before is None or dict(before.files()) != files
        return is_new or any(stamp.mtime_ns >= self._since_ns for stamp in files.values())

    def _has_ended(self, view: TrialView) -> bool:
        description = describe(view.as_trial(self._components.settings.root))
        is_one_of_many = len(self._known) > 1 or description.trial_id is not None
        return is_one_of_many and description.state in {"finished", "failed"}
