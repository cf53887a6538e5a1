"""The trackers' contract, for the servers that the tests start."""

from syncd import testing


class ProjectContract(testing.TrackerContract):
    """Looks at the server through `project`, which the `url` fixture sets."""

    def curve(self, url, run_id, key):
        return self._seen(run_id).series(key)

    def delete(self, url, run_id):
        self.project.delete(self._seen(run_id))

    def _seen(self, run_id):
        return next(run for run in self.project.runs() if run.id == run_id)
