"""Keeps each file once in a cache of model folders. Every folder stays whole, since a hard link is the file itself."""

import fcntl
import filecmp
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ffnserve_ir.folder.files import FILE_PATTERN


def link_duplicates(folder: Path, cache: Path) -> None:
    """Replaces each file of `folder` by a link to an equal one in another folder `cache`/*/*, if there is one."""
    descriptor = os.open(cache, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # Two exports that end together would otherwise swap their files.
        others = [other for other in cache.glob("*/*/") if other != folder]
        for path in list(folder.iterdir()):
            if re.match(FILE_PATTERN, path.name):
                _link(path, (other / path.name for other in others))
    finally:
        os.close(descriptor)


def _link(path: Path, candidates: Iterable[Path]) -> None:
    link = path.with_name(".link")
    for candidate in candidates:
        with suppress(OSError):  # It is not there, or the file system has no hard links.
            link.unlink(missing_ok=True)
            os.link(candidate, link, follow_symlinks=False)
            # The other file may have been damaged, or opened to other users, since it was written.
            if _access(link) == _access(path) and filecmp.cmp(link, path, shallow=False):
                link.replace(path)
                break
    link.unlink(missing_ok=True)


def _access(path: Path) -> tuple[int, int, int]:
    status = path.lstat()
    return status.st_mode, status.st_uid, status.st_gid
