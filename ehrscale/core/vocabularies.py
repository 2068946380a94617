"""What the structure of an ICD or ATC code says about the codes above it."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

System = Literal["icd", "icd9", "icd10", "atc"]

_PREFIX_AND_LEAF = re.compile(r"(?s)(.*[/:])?(.*)")
# An ICD-10 code with a mark or a title after it: `I95.2†`, or `I95.2 - Hypotension due to drugs`.
_ANNOTATED_ICD10 = re.compile(r"(?s)((?:[^ ]*[/:])?)([A-Z]\d\d\.?[0-9A-Z]{0,4})(?:[†*+!#]| .*)")
_ICD9_AND_ICD10 = re.compile(r"V(?:[0-8]\d|9[01])\.?\d{0,2}|E(?:[89]\d\d|0[0-3]\d)\d?")
_ICD10 = re.compile(r"[A-Z]\d[0-9A-Z]\.?[0-9A-Z]{0,4}")
_ICD10_PROCEDURE = re.compile(r"[0-9A-Z]{7}")
_ICD9 = re.compile(r"(?:E\d{3}|[V\d]\d\d)\.?\d{0,2}")
_ICD9_PROCEDURE = re.compile(r"\d\d\.?\d{1,2}")
_ATC = re.compile(r"[A-Z]\d\d(?:[A-Z](?:[A-Z](?:\d\d)?)?)?")
_STATED_VERSION = re.compile(r"ICD\W*_?(9|10)", re.IGNORECASE)
_ICD_PREFIX = re.compile(r"icd|diag|dx|cond|proc", re.IGNORECASE)
_LONGEST_ICD_ANCESTOR = 6

_CHAPTERS = {
    "icd10": {
        "A00-B99": "Infections", "C00-D49": "Neoplasms", "D50-D89": "Blood and immunity",
        "E00-E90": "Hormones, nutrition and metabolism", "F00-F99": "Mind and behaviour",
        "G00-G99": "Nervous system", "H00-H59": "Eye", "H60-H95": "Ear", "I00-I99": "Circulation",
        "J00-J99": "Breathing", "K00-K95": "Digestion", "L00-L99": "Skin",
        "M00-M99": "Muscles and bones", "N00-N99": "Urinary and genital system",
        "O00-O99": "Pregnancy and birth", "P00-P96": "Newborns", "Q00-Q99": "Malformations",
        "R00-R99": "Symptoms and findings", "S00-T98": "Injury and poisoning",
        "U00-U99": "Special purposes", "V00-Y99": "External causes",
        "Z00-Z99": "Health status and contact with services",
    },
    "icd9": {
        "001-139": "Infections", "140-239": "Neoplasms",
        "240-279": "Hormones, nutrition, metabolism and immunity", "280-289": "Blood",
        "290-319": "Mind and behaviour", "320-389": "Nervous system and senses",
        "390-459": "Circulation", "460-519": "Breathing", "520-579": "Digestion",
        "580-629": "Urinary and genital system", "630-679": "Pregnancy and birth",
        "680-709": "Skin", "710-739": "Muscles and bones", "740-759": "Malformations",
        "760-779": "Newborns", "780-799": "Symptoms and findings",
        "800-999": "Injury and poisoning", "E000-E999": "External causes",
        "V01-V91": "Health status and contact with services",
    },
}  # fmt: skip


def split_code(code: str) -> tuple[str, str]:
    """Separate the prefix that a source gives a code from the vocabulary's own code, the leaf.

    Args:
        code: Such as `DIAGNOSIS//ICD//10//I95.2`.

    Returns:
        The prefix, which may be empty, and the leaf: `DIAGNOSIS//ICD//10//` and `I95.2`. A mark
        or a title after an ICD-10 code is dropped.
    """
    match = _ANNOTATED_ICD10.fullmatch(code) or _PREFIX_AND_LEAF.fullmatch(code)
    assert match
    return match[1] or "", match[2]


def icd_of(code: str, *, any_prefix: bool) -> tuple[str, str] | None:
    """Recognise an ICD diagnosis. One that fits both versions is ICD-10, unless its prefix says 9.

    Args:
        code: With its prefix.
        any_prefix: Accept any prefix. Otherwise it must be empty or suggest ICD, because a lab
            item such as 50912 looks like ICD-9.

    Returns:
        `icd9` or `icd10`, and the leaf in upper case without its dot. None for any other code.
    """
    prefix, leaf = split_code(code)
    is_drug = len(leaf) == 7 and _ATC.fullmatch(leaf)
    if is_drug or _is_procedure(prefix) or not (any_prefix or _may_be_icd(prefix)):
        return None
    stated = _stated_version(prefix)
    for version, pattern in (("icd10", _ICD10), ("icd9", _ICD9)):
        if stated in (None, version) and pattern.fullmatch(leaf.upper()):
            return version, _dotless(leaf)
    return None


@lru_cache(maxsize=1 << 18)
def structural_ancestors(code: str, system: System, any_prefix: bool) -> tuple[str, ...]:
    """List the codes above a code: its shorter forms and, for a diagnosis, its chapter.

    Args:
        code: With its prefix.
        system: The vocabulary. `icd` means either version.
        any_prefix: As for `icd_of`.

    Returns:
        The ancestors, broadest first, with the code's own prefix and its dot if it has one. There
        are none if the code is not of that vocabulary.

    Example:
        >>> structural_ancestors("DX//I95.2", "icd", False)
        ('DX//I00-I99', 'DX//I95')
    """
    prefix, leaf = split_code(code)
    stated = _stated_version(prefix)
    if system == "atc":
        ancestors = _atc_ancestors(prefix, leaf)
    elif stated and system not in ("icd", stated):
        ancestors = []
    elif _is_procedure(prefix):
        ancestors = _procedure_ancestors(leaf, system)
    elif any_prefix or _may_be_icd(prefix):
        # `icd_of` reads the version from the prefix, so the one that was asked for is put there.
        with_version = code if stated or system == "icd" else f"{system}/{code}"
        ancestors = _diagnosis_ancestors(with_version, leaf)
    else:
        ancestors = []
    return tuple(prefix + ancestor for ancestor in ancestors)


def fits_both_versions(code: str) -> bool:
    """Say whether a code could be either ICD-9 or ICD-10, as `V10.1` could.

    Args:
        code: With its prefix.

    Returns:
        False if the prefix names a version, or does not suggest ICD.
    """
    prefix, leaf = split_code(code)
    if not _ICD9_AND_ICD10.fullmatch(leaf):
        return False
    return _may_be_icd(prefix) and not _stated_version(prefix)


def chapter_title(code: str) -> str | None:
    """Put an ICD chapter into words.

    Args:
        code: Such as `DX//I00-I99`.

    Returns:
        A short title, or None if the code is not a chapter.
    """
    _, leaf = split_code(code)
    return _CHAPTERS["icd10"].get(leaf) or _CHAPTERS["icd9"].get(leaf)


def _atc_ancestors(prefix: str, leaf: str) -> list[str]:
    if _ATC.fullmatch(_dotless(leaf)) and not _ICD_PREFIX.search(prefix):
        return _shortened(leaf, [1, 3, 4, 5])
    return []


def _procedure_ancestors(leaf: str, system: System) -> list[str]:
    if system != "icd10" and _ICD9_PROCEDURE.fullmatch(leaf):
        return _shortened(leaf, [2, 3])
    if system != "icd9" and _ICD10_PROCEDURE.fullmatch(leaf):
        return _shortened(leaf, [1, 2, 3, 4])
    return []


def _diagnosis_ancestors(code: str, leaf: str) -> list[str]:
    diagnosis = icd_of(code, any_prefix=True)
    if diagnosis is None:
        return []
    version, _ = diagnosis
    dotless = _dotless(leaf)
    category_length = 4 if version == "icd9" and dotless.startswith("E") else 3
    chapters = list(_CHAPTERS[version])
    # A dot sorts after a hyphen, so the category `I00` lands just after the chapter `I00-I99`.
    position = bisect_right(chapters, f"{dotless[:category_length]}.")
    chapter = chapters[max(position - 1, 0)]
    return [chapter, *_shortened(leaf, range(category_length, _LONGEST_ICD_ANCESTOR + 1))]


def _shortened(leaf: str, lengths: Iterable[int]) -> list[str]:
    """The leaf cut to each length that is shorter than it. The dot is kept and not counted."""
    dotless = _dotless(leaf)
    dot = leaf.find(".") if "." in leaf else len(leaf)
    return [
        f"{dotless[:dot]}.{dotless[dot:length]}" if length > dot else dotless[:length]
        for length in lengths
        if length < len(dotless)
    ]


def _dotless(leaf: str) -> str:
    return leaf.upper().replace(".", "")


def _stated_version(prefix: str) -> str | None:
    match = _STATED_VERSION.search(prefix)
    return f"icd{match[1]}" if match else None


def _is_procedure(prefix: str) -> bool:
    return "proc" in prefix.lower()


def _may_be_icd(prefix: str) -> bool:
    return not prefix or bool(_ICD_PREFIX.search(prefix))
