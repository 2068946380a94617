"""Units that a source's unit column shows, where they are not part of its codes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ehrscale.errors import DataError
from ehrscale.store.manifest import Manifest, SourceFile


def units_by_code(sources: Sequence[SourceFile]) -> dict[str, set[str]]:
    units: dict[str, set[str]] = defaultdict(set)
    for source in sources:
        for code, names in source.units.items():
            units[code].update(names)
    return dict(sorted(units.items()))


def mixed_units(sources: Sequence[SourceFile]) -> dict[str, list[str]]:
    return {code: sorted(names) for code, names in units_by_code(sources).items() if len(names) > 1}


class FittedUnits:
    def __init__(self, manifest: Manifest, codes: Iterable[str]) -> None:
        units = units_by_code(manifest.origin.sources if manifest.origin else manifest.source_files)
        self._units = {code: units[code] for code in units.keys() & codes}
        self._reference = manifest.reference

    def check(self, pairs: Iterable[tuple[str, str]]) -> None:
        for code, unit in sorted(pairs):
            fitted = self._units.get(code)
            if fitted and unit.lower() not in {name.lower() for name in fitted}:
                raise DataError(
                    f"'{code}' is given in {unit}, and {self._reference} was fitted on "
                    f"{' and '.join(sorted(fitted))}. Convert the values, and their unit."
                )
