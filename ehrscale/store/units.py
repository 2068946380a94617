"""Units that a source's unit column shows, where they are not part of its codes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from ehrscale.core.errors import DataError, SpecError
from ehrscale.store.manifest import PipelineManifest
from ehrscale.store.records import SourceFile


def units_by_code(sources: Sequence[SourceFile]) -> dict[str, set[str]]:
    """Collect the units that files have shown.

    Args:
        sources: The files of a version.

    Returns:
        The units of each code that has any, in order of code.
    """
    units: dict[str, set[str]] = defaultdict(set)
    for source in sources:
        for code, names in source.units.items():
            units[code].update(names)
    return dict(sorted(units.items()))


def mixed_units(sources: Sequence[SourceFile]) -> dict[str, list[str]]:
    """Find the codes that have several units. Letter case alone makes no difference.

    Args:
        sources: The files of a version.

    Returns:
        The sorted units of each such code.
    """
    return {
        code: sorted(names)
        for code, names in units_by_code(sources).items()
        if len({name.lower() for name in names}) > 1
    }


def refuse_code_with_several_units(
    sources: Sequence[SourceFile], codes: Iterable[str], place: str
) -> None:
    """Refuse to use the values of a code that has several units.

    Args:
        sources: The files of a version.
        codes: The codes whose values are to be used, each by itself.
        place: The option that uses them, for the message.
    """
    mixed = mixed_units(sources)
    affected = mixed.keys() & codes
    if affected:
        code = min(affected)
        raise DataError(
            f"{place}: the code '{code}' has values in several units "
            f"({', '.join(mixed[code][:5])}), which must not be mixed. Set `unit: unit` under "
            "`events` to make the unit part of each code, or leave this code out."
        )


def refuse_codes_that_differ_in_unit(
    sources: Sequence[SourceFile], codes: Iterable[str], place: str
) -> None:
    """Refuse to pool the values of some codes, unless all have one unit.

    Args:
        sources: The files of a version.
        codes: The codes whose values are to be taken together.
        place: The option that pools them, for the message.
    """
    units = units_by_code(sources)
    names = sorted({unit.lower() for code in units.keys() & codes for unit in units[code]})
    if len(names) > 1:
        raise SpecError(
            f"{place} has values in {' and '.join(names[:5])}, which must not be averaged or held "
            "to one limit. Name the codes of one unit. For MEDS, set `unit: unit` first."
        )


class FittedUnits:
    """The units on which a version was fitted, which fresh events must share.

    Args:
        manifest: The version. If it reuses another's fit, the units are those of that fit.
        codes: The codes whose values its features use.
    """

    def __init__(self, manifest: PipelineManifest, codes: Iterable[str]) -> None:
        units = units_by_code(manifest.origin.sources if manifest.origin else manifest.source_files)
        self._units = {code: units[code] for code in units.keys() & codes}
        self._seen_codes = set(units)
        # For codes that end in their unit: the fitted units, by the code without it.
        self._units_by_stem: dict[str, set[str]] = defaultdict(set)
        for code, names in self._units.items():
            for unit in names:
                if code.endswith(f"//{unit}"):
                    self._units_by_stem[code.removesuffix(f"//{unit}")].add(unit)
        self._reference = manifest.reference

    def check(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Refuse a unit that the fit did not see. A code that had no unit may have any.

        Args:
            pairs: Each code of the fresh events, with each of its units.
        """
        for code, unit in sorted(pairs):
            fitted = self._units.get(code)
            if fitted and unit.lower() not in {name.lower() for name in fitted}:
                raise self._other_unit(code, unit, fitted)

    def check_units_in_codes(self, pairs: Collection[tuple[str, str]]) -> None:
        """Refuse a measurement that comes only in a new unit, where units are part of codes.

        It would be a code that the fit never saw, and so be ignored.

        Args:
            pairs: Each code of the fresh events, with each of its units.
        """
        given = {code for code, _ in pairs}
        for code, unit in sorted(pairs):
            if code in self._seen_codes or not code.endswith(f"//{unit}"):
                continue
            stem = code.removesuffix(f"//{unit}")
            fitted = self._units_by_stem.get(stem)
            if fitted and not any(f"{stem}//{name}" in given for name in fitted):
                raise self._other_unit(stem, unit, fitted)

    def _other_unit(self, code: str, unit: str, fitted: Iterable[str]) -> DataError:
        return DataError(
            f"'{code}' is given in {unit}, and {self._reference} was fitted on "
            f"{' and '.join(sorted(fitted))}. Convert the values, and their unit."
        )
