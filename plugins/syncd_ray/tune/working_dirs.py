"""Moves the trials' working directories into the root, where the daemon sees them.

Ray makes them in its temporary directory, as `working_dirs/TRIAL`. That folder becomes a link to a
staging directory in the root, from where each is renamed into its trial before any training runs.
A process keeps its working directory through a rename, and a link keeps Ray's path to it good.
"""

import contextlib
import os
from pathlib import Path

from syncd.store import TEMPORARY_PREFIX

NAME = "working_dir"


class WorkingDirs:
    def __init__(self, root: Path, rays_folder: Path) -> None:
        self._root = root
        self._folder = rays_folder
        self._staging = root / f"{TEMPORARY_PREFIX}working-dirs"

    def open(self) -> None:
        self.close()  # a killed driver leaves its links, and their targets may be gone
        self._staging.mkdir(exist_ok=True)
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # then a rename works only on the same disk
            self._folder.symlink_to(self._staging)
        for driver in self._root.glob(f"*/{NAME}"):  # so that `setup` finds what was restored
            with contextlib.suppress(FileExistsError):
                (self._folder / driver.parent.name).symlink_to(driver)

    def adopt(self, trial: str) -> bool:
        """False if the trial has no working directory on this node."""
        place, driver = self._folder / trial, self._root / trial / NAME
        if place.is_symlink() or not place.exists():
            return place.exists()
        if driver.exists():
            for entry in driver.iterdir():
                if not os.path.lexists(place / entry.name):
                    entry.rename(place / entry.name)
        place.rename(driver)
        place.symlink_to(driver)
        return True

    def close(self) -> None:
        for folder in (self._staging, self._folder):
            if folder.is_symlink():
                folder.unlink()
            elif folder.exists():
                for link in filter(Path.is_symlink, list(folder.iterdir())):
                    link.unlink()
                with contextlib.suppress(OSError):  # files of a trial that never started stay
                    folder.rmdir()
