"""A node on which `syncd run` prepares the root, without the processes."""

from syncd import Daemon
from syncd.capture.exclusions import ASIDE
from syncd.config.settings import Settings
from syncd.run.preparation import Preparation


class Node:
    def __init__(self, place, name, **options):
        self.root = place / name
        self.root.mkdir()
        self.options = {"to": place / "store", "settle": 0.02, "poll": True, **options}
        self.options["single_run"] = True

    def daemon(self):
        return Daemon(self.root, **self.options, once=True)

    def sync(self):
        with self.daemon() as daemon:
            assert daemon.flush().is_safe

    def preparation(self, command="one"):
        return Preparation(Settings.of(self.root, self.options), [command])

    def resume_from(self):
        point = self.preparation().first().resume_from
        return point and point.target

    def aside(self):
        return {
            str(p.relative_to(top)) for top in self.root.glob(f"{ASIDE}/*") for p in top.iterdir()
        }
