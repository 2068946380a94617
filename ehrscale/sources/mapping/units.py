"""Units that a source's unit column shows, where they are not part of its codes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ehrscale.core.errors import DataError, SpecError
from ehrscale.store.manifest import Manifest, SourceFile


def units_by_code(sources: Sequence[SourceFile]) -> dict[str, set[str]]:
    units: dict[str, set[str]] = defaultdict(set)
    for source in sources:
        for code, names in source.units.items():
            units[code].update(names)
    return dict(sorted(units.items()))


def mixed_units(sources: Sequence[SourceFile]) -> dict[str, list[str]]:
    """The codes that have several units, in more than their letter case."""
    return {
        code: sorted(names)
        for code, names in units_by_code(sources).items()
        if len({name.lower() for name in names}) > 1
    }


def refuse_code_with_several_units(
    sources: Sequence[SourceFile], codes: Iterable[str], place: str
) -> None:
    """Refuse to use the values of a code that has several units."""
    mixed = mixed_units(sources)
    for code in sorted(mixed.keys() & codes):
        raise DataError(
            f"{place}: the code '{code}' has values in several units "
            f"({', '.join(mixed[code][:5])}), which must not be mixed. Set `unit: unit` under "
            "`events` to make the unit part of each code, or leave this code out."
        )


def refuse_codes_that_differ_in_unit(
    sources: Sequence[SourceFile], codes: Iterable[str], place: str
) -> None:
    """Refuse to take the values of these codes together, unless all have one unit."""
    units = units_by_code(sources)
    found = sorted({unit.lower() for code in units.keys() & codes for unit in units[code]})
    if len(found) > 1:
        raise SpecError(
            f"{place} has values in {' and '.join(found[:5])}, which must not be averaged or held "
            "to one limit. Name the codes of one unit. For MEDS, set `unit: unit` first."
        )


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
