"""A training with a store and a disk of its own, so that both can be taken from under it."""

import contextlib
import os
import shutil
import subprocess
import time

import fsspec

from tests.soak.lives import Training
from tests.support.command import syncd

_DISK = "256m"
_ROOM = 8 << 20
"""Enough for the trainer's next save and for syncd's state, but not for six deleted saves."""


@contextlib.contextmanager
def small_disk(path):
    """Tells whether this user may mount one. If not, the path is a plain directory."""
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={_DISK}", "tmpfs", path]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        yield False
        return
    try:
        yield True
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


class HardPressed(Training):
    def __init__(self, *arguments, disk, can_fill):
        super().__init__(*arguments)
        self.disk, self.can_fill = disk, can_fill

    def _disturb(self, syncing):
        hardships = [self._put_the_store_back, self._purge, *[self._fill_the_disk] * self.can_fill]
        if self.chance.random() < 0.5:
            super()._disturb(syncing)
        else:
            self.chance.choice(hardships)()

    def _put_the_store_back(self):
        """As from a backup. Packs are never rewritten, so their names are backup enough."""
        self.events["store put back"] += 1
        files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        names = files.find(self.store)
        backup = files.cat([name for name in names if "/packs/" not in name], on_error="omit")
        self.judge.check_progress()
        self.proxies["store"].fail("reset")
        time.sleep(1)  # for the requests that are past the proxy
        files.rm(sorted({*files.find(self.store)} - {*names}))
        files.pipe(backup)
        self.judge.safe_step = 0
        self._heal()
        self.judge.check_progress()

    def _purge(self):
        """Under a live daemon. It also rewrites each delta whose base has been pruned."""
        self.judge.check_progress()
        self.events["purge"] += 1
        syncd("forget", self.store, f"{self.name}/progress.json", "--purge")
        self.judge.check_newest_snapshot()
        self.judge.check_progress()

    def _fill_the_disk(self):
        """While the store is away, the daemon would gladly hold on to what the trainer deletes."""
        self.events["disk nearly full"] += 1
        self.proxies["store"].fail(self.chance.choice(["hang", 503]))
        with open(ballast := self.disk / "ballast", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(self.disk).free - _ROOM)
        time.sleep(15)
        ballast.unlink()
