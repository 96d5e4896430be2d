"""Where profiles live, and how they are read and written without ever losing one."""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..core.device import Device
from ..core.errors import FlashtuneError, warn_once
from ..core.profile import Entry, Profile
from .codec import DamagedError, LaterFormatError, dumps, loads

BUNDLED = Path(__file__).resolve().parents[1] / "profiles"
_LOCK_SECONDS = 60


def user_directory() -> Path:
    if chosen := os.environ.get("FLASHTUNE_PROFILE_DIR"):
        return Path(chosen).expanduser()
    data_home = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(data_home) / "flashtune" / "profiles"


def file_stem(card_name: str) -> str:
    """Safe on any file system. A name that is not plain gets a hash, so that two such names cannot collide."""
    stem = re.sub(r"[^a-z0-9]+", "-", card_name.lower()).strip("-")
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 -]{0,79}", card_name):
        return stem
    return f"{stem[:60] or 'gpu'}-{hashlib.sha256(card_name.encode(errors='replace')).hexdigest()[:8]}"


def profile_path(device: Device) -> Path:
    return user_directory() / f"{file_stem(device.name)}.json"


def profile_files(directory: Path) -> list[Path]:
    try:
        return sorted(path for path in directory.iterdir() if path.suffix == ".json")
    except OSError:
        return []


def read(path: Path) -> Profile:
    try:
        return loads(path.read_bytes())
    except OSError as error:
        raise FlashtuneError(f"cannot read the profile {path}: {error.strerror}") from None
    except (DamagedError, LaterFormatError) as error:
        raise type(error)(f"cannot use the profile {path}: {error}") from None


def readable_profiles(directory: Path) -> Iterator[tuple[Path, Profile]]:
    """Any other file costs one warning, and is left as it is."""
    for path in profile_files(directory):
        try:
            yield path, read(path)
        except FlashtuneError as error:
            if path.exists():  # or else it was removed meanwhile
                warn_once(str(path), f"{error}. Going on without it.")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the right to change `path`. Readers need no lock, since files are replaced whole."""
    from filelock import FileLock, Timeout

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS):
            yield
    except Timeout:
        raise FlashtuneError(f"another process has held the lock on {path} for {_LOCK_SECONDS} s") from None
    except OSError as error:
        hint = "set FLASHTUNE_PROFILE_DIR to a folder that you can write to"
        raise FlashtuneError(f"cannot write {path}: {error.strerror}; {hint}") from None


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def set_aside(path: Path, why: str) -> Path:
    """Rename a file so that it is no longer found. The lock must be held."""
    names = (path.with_name(f"{path.name}.{why}-{n}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def _open_for_update(path: Path, device: Device, notify: Callable[[str], None]) -> Profile:
    """A damaged file is set aside. One of a later format, or that was made read-only, is refused."""
    if not path.exists():
        return Profile(device)
    if not path.stat().st_mode & 0o222:
        raise FlashtuneError(f"{path} is read-only; make it writable, or set FLASHTUNE_PROFILE_DIR to another folder")
    try:
        return Profile(device, read(path).entries)
    except DamagedError as error:
        aside = set_aside(path, "damaged")
        notify(f"{error}. It is kept as {aside.name}.")
        return Profile(device)


def update(
    device: Device, entries: Iterable[Entry], notify: Callable[[str], None] = lambda text: warn_once(text, text)
) -> Profile:
    """Merge `entries` into the card's profile. With none, this only proves that the profile can be written."""
    path = profile_path(device)
    with locked(path):
        before = _open_for_update(path, device, notify)
        after = before.merged(entries)
        if after != before:
            write_atomically(path, dumps(after))
    return after
