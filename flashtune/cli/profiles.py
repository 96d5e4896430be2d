"""flashtune profiles"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import FlashtuneError
from .options import Json
from .output import figure, print_json, print_table, say, warn

if TYPE_CHECKING:
    from ..core.profile import Entry, Profile

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="List, show, merge and remove stored profiles.")
_NAME_HELP = "A name from `profiles list`, a card such as h100, or a file."


def _is_stale(entry: "Entry") -> bool:
    try:
        from ..kernels.registry import is_stale
    except ImportError:  # no Triton on this platform
        return False
    return is_stale(entry)


def describe_profile(path: Path, profile: "Profile") -> dict[str, Any]:
    """The counts take one entry for each problem: the one that a call uses on the installed Triton."""
    from ..core.profile import minor_release
    from ..store import files, lookup

    entries = profile.preferred(lookup.installed_triton())
    measured = sum(entry.measured for entry in entries)
    releases = sorted({minor_release(entry.triton) for entry in profile.entries})
    return {
        "name": path.stem,
        "path": str(path),
        "bundled": path.parent == files.BUNDLED,
        "device": profile.device.name,
        "measured": measured,
        "estimated": len(entries) - measured,
        "stale": sum(map(_is_stale, entries)),
        "triton": [f"{major}.{minor}" for major, minor in releases],
    }


@app.command("list")
def list_profiles(as_json: Json = False) -> None:
    """List your profiles and the bundled ones."""
    from ..store.files import BUNDLED, readable_profiles, user_directory

    found = [describe_profile(*pair) for pair in readable_profiles(user_directory(), BUNDLED)]
    if as_json:
        return print_json({"directory": str(user_directory()), "profiles": found})
    keys = "name", "device", "measured", "estimated", "stale"
    rows = (
        [*(row[key] for key in keys), ", ".join(row["triton"]), "bundled" if row["bundled"] else "yours"]
        for row in found
    )
    print_table((*keys, "Triton", "whose"), rows)
    say(f"Yours are in {user_directory()}")


@app.command()
def show(name: Annotated[str | None, typer.Argument(help=_NAME_HELP)] = None, as_json: Json = False) -> None:
    """Show a profile's entries. The name may be left out if you have only one."""
    from ..store import codec, files, names

    path = names.find(name, or_borrowed=True)
    profile = files.read(path)
    if as_json:
        entries = [codec.entry_to_json(entry) | {"stale": _is_stale(entry)} for entry in profile.entries]
        device = vars(profile.device)
        return print_json({"path": str(path), "format": codec.FORMAT, "device": device, "entries": entries})
    say(f"{profile.device.name}: {path}", "bold")
    rows = []
    for entry in profile.entries:
        source = ("measured" if entry.measured else "estimated") + ", stale" * _is_stale(entry)
        times = figure(entry.untuned_us, 1), figure(entry.time_us, 1)
        rows.append((entry.problem, entry.triton, *times, source, entry.choice))
    print_table(("problem", "Triton", "untuned µs", "tuned µs", "source", "config"), rows)


@app.command()
def merge(files: Annotated[list[Path], typer.Argument(help="Profile files.")], as_json: Json = False) -> None:
    """Merge other machines' profiles into yours for the same cards."""
    from ..store.files import profile_path, read, update

    incoming = [read(path) for path in files]  # all must be readable before any is merged
    merged = {profile_path(profile.device): update(profile.device, profile.entries, warn) for profile in incoming}
    if as_json:
        return print_json({"profiles": [describe_profile(*pair) for pair in merged.items()]})
    for path, profile in merged.items():
        say(f"{path} now has {len(profile.entries)} entries")


@app.command()
def remove(name: Annotated[str, typer.Argument(help=_NAME_HELP)], as_json: Json = False) -> None:
    """Remove one of your profiles. It is kept under another name, which `merge` can bring back."""
    from ..store.files import locked, set_aside, user_directory
    from ..store.names import find

    path = find(name)
    if path.parent.resolve() != user_directory().resolve():
        raise FlashtuneError(f"{path} is not among your profiles in {user_directory()}, so it stays")
    with locked(path):
        kept = set_aside(path, "removed")
    if as_json:
        return print_json({"removed": str(path), "kept_as": str(kept)})
    say(f"Removed {path}; it is kept as {kept.name}")
