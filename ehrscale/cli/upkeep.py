"""Commands that look after a store."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import ehrscale
from ehrscale.cli.options import AsJson, Reference, StoreUrl
from ehrscale.cli.output import report
from ehrscale.core.errors import StoreError


def tag(
    reference: Reference,
    tag: Annotated[str, Argument(help="Afterwards, NAME@TAG stands for this version.")],
    move: Annotated[bool, Option("--move", help="Take the tag from another version.")] = False,
    delete: Annotated[bool, Option("--delete", help="Remove the tag.")] = False,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Give a version a name, which also keeps it from being dropped."""
    opened = ehrscale.Store(store)
    if delete:
        opened.untag(reference, tag)
        report({"removed": tag}, f"Removed the tag '{tag}'.", as_json)
    else:
        tagged = opened.tag(reference, tag, move=move)
        report({"tag": tag, "version": tagged}, f"Tagged {tagged} as '{tag}'.", as_json)


def verify(
    reference: Annotated[
        str | None, Argument(metavar="[NAME[@VERSION]]", help="Default: the whole store.")
    ] = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Check every stored byte against its checksum."""
    found = ehrscale.Store(store).verify(reference)
    checked = f"Checked {found.versions:,} versions: {found.parts:,} parts, {_size(found.size)}."
    report(asdict(found), "\n".join([checked, *(found.faults or ["All are intact."])]), as_json)
    if found.faults:
        raise StoreError(f"Damaged or missing files: {len(found.faults):,}.")


def drop(
    references: Annotated[list[str], Argument(metavar="NAME@VERSION...")],
    every: Annotated[bool, Option("--all", help="Drop every version of a bare name.")] = False,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Drop versions for good. `gc` then frees their space."""
    dropped = ehrscale.Store(store).drop(*references, all_versions=every)
    report({"dropped": dropped}, f"Dropped {', '.join(dropped)}. Run `ehrscale gc` next.", as_json)


def gc(
    dry_run: Annotated[bool, Option("--dry-run", help="List the files, and remove none.")] = False,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Remove the files that no version needs."""
    found = ehrscale.Store(store).gc(dry_run=dry_run)
    amount = f"{len(found.parts):,} parts, {_size(found.size)}."
    lines = [*found.parts, f"Would remove {amount}"] if dry_run else [f"Removed {amount}"]
    report(asdict(found) | {"dry_run": dry_run}, "\n".join(lines), as_json)


def _size(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)
