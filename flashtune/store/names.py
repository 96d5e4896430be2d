"""Finds a profile by the name that a user types."""

import os
from contextlib import suppress
from pathlib import Path

from ..core.errors import FlashtuneError, UsageError
from ..hardware.cards import known_card
from .files import BUNDLED, file_stem, profile_files, user_directory
from .lookup import profiles_for


def find(name: str | None, or_borrowed: bool = False) -> Path:
    """By path; or else by file name, card name or short card name, the user's before the bundled.

    With `or_borrowed`, a card that has no profile of its own gives the first that it borrows.
    """
    own, every = profile_files(user_directory()), profile_files(user_directory(), BUNDLED)
    choices = f"choose one of {', '.join(dict.fromkeys(path.stem for path in every))}"
    if name is None:
        if len(own) != 1:
            raise UsageError(f"you have {len(own)} profiles, so a name is needed; {choices}")
        return own[0]
    if os.path.isfile(name):
        return Path(name)
    stems, borrowed = {name.removesuffix(".json"), file_stem(name)}, []
    with suppress(UsageError):
        device = known_card(name).device
        stems.add(file_stem(device.name))
        borrowed = [path for path, _ in profiles_for(device, user_directory())] if or_borrowed else []
    if found := [path for path in every if path.stem in stems] + borrowed:
        return found[0]
    raise FlashtuneError(f"there is no profile {name!r}; {choices}")
