"""Commands that look after a store."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option
lazy from rich import filesize

import ehrscale
from ehrscale.cli.options import AsJson, Reference, StoreUrl
from ehrscale.cli.output import print_result
from ehrscale.core.errors import StoreError


def tag(
    reference: Reference,
    tag: Annotated[str, Argument(help="Afterwards, NAME@TAG stands for this version.")],
    move: Annotated[bool, Option("--move", help="Take the tag from another version.")] = False,
    delete: Annotated[bool, Option("--delete", help="Remove the tag.")] = False,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Give a version a name, which also keeps it from being dropped."""
    store = ehrscale.Store(store_url)
    if delete:
        store.untag(reference, tag)
        print_result({"removed": tag}, f"Removed the tag '{tag}'.", as_json)
    else:
        tagged = store.tag(reference, tag, move=move)
        print_result({"tag": tag, "version": tagged}, f"Tagged {tagged} as '{tag}'.", as_json)


def verify(
    reference: Annotated[
        str | None, Argument(metavar="[NAME[@VERSION]]", help="Default: the whole store.")
    ] = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Check every stored byte against its checksum."""
    result = ehrscale.Store(store_url).verify(reference)
    size = filesize.decimal(result.size)
    checked = f"Checked {result.versions:,} versions: {result.parts:,} parts, {size}."
    verdict = result.faults or ["All are intact."]
    print_result(asdict(result), "\n".join([checked, *verdict]), as_json)
    if result.faults:
        raise StoreError(f"Damaged or missing files: {len(result.faults):,}.")


def drop(
    references: Annotated[list[str], Argument(metavar="NAME@VERSION...")],
    all_versions: Annotated[
        bool, Option("--all", help="Drop every version of a bare name.")
    ] = False,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Drop versions for good. `gc` then frees their space."""
    dropped = ehrscale.Store(store_url).drop(*references, all_versions=all_versions)
    print_result(
        {"dropped": dropped}, f"Dropped {', '.join(dropped)}. Run `ehrscale gc` next.", as_json
    )


def gc(
    dry_run: Annotated[bool, Option("--dry-run", help="List the files, and remove none.")] = False,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Remove the files that no version needs."""
    garbage = ehrscale.Store(store_url).gc(dry_run=dry_run)
    amount = f"{len(garbage.parts):,} parts, {filesize.decimal(garbage.size)}."
    lines = [*garbage.parts, f"Would remove {amount}"] if dry_run else [f"Removed {amount}"]
    print_result(asdict(garbage) | {"dry_run": dry_run}, "\n".join(lines), as_json)
