"""What the structure of an ICD or ATC code says about the codes above it."""

import re
from bisect import bisect_right
from functools import lru_cache
from typing import Literal

System = Literal["icd", "icd9", "icd10", "atc"]

_PARTS = re.compile(r"(?s)(.*[/:])?(.*)")
# As in `I95.2†` and `I95.2 - Hypotension due to drugs`.
_DECORATED = re.compile(r"(?s)((?:[^ ]*[/:])?)([A-Z]\d\d\.?[0-9A-Z]{0,4})(?:[†*+!#]| .*)")
_IN_BOTH = re.compile(r"V(?:[0-8]\d|9[01])\.?\d{0,2}|E(?:[89]\d\d|0[0-3]\d)\d?")
_ICD10 = re.compile(r"[A-Z]\d[0-9A-Z]\.?[0-9A-Z]{0,4}")
_ICD10_PROCEDURE = re.compile(r"[0-9A-Z]{7}")
_ICD9 = re.compile(r"(?:E\d{3}|[V\d]\d\d)\.?\d{0,2}")
_ICD9_PROCEDURE = re.compile(r"\d\d\.?\d{1,2}")
_ATC = re.compile(r"[A-Z]\d\d(?:[A-Z](?:[A-Z](?:\d\d)?)?)?")
_VERSION = re.compile(r"ICD\W*_?(9|10)", re.IGNORECASE)
_IS_ICD = re.compile(r"icd|diag|dx|cond|proc", re.IGNORECASE)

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
    """`DIAGNOSIS//ICD//10//` and `I95.2`."""
    found = _DECORATED.fullmatch(code) or _PARTS.fullmatch(code)
    assert found
    return found[1] or "", found[2]


def icd_of(code: str, *, any_prefix: bool) -> tuple[str, str] | None:
    """The version and the dotless form of an ICD diagnosis, if the code is one."""
    prefix, leaf = split_code(code)
    is_drug = len(leaf) == 7 and _ATC.fullmatch(leaf)
    if is_drug or "proc" in prefix.lower() or not (any_prefix or _may_be_icd(prefix)):
        return None
    stated = _VERSION.search(prefix)
    for version, pattern in (("10", _ICD10), ("9", _ICD9)):
        if (not stated or stated[1] == version) and pattern.fullmatch(leaf.upper()):
            return f"icd{version}", leaf.upper().replace(".", "")
    return None


@lru_cache(maxsize=1 << 18)
def structural_ancestors(code: str, system: System, any_prefix: bool) -> tuple[str, ...]:
    """Ancestors keep the code's prefix, and its dot if it has one.

    The lab item 50912 looks like ICD-9, so with `any_prefix` off a prefix must suggest ICD.
    """
    prefix, leaf = split_code(code)
    dotless, chapters = leaf.upper().replace(".", ""), []
    stated = _VERSION.search(prefix)
    if system == "atc":
        lengths = [1, 3, 4, 5] if _ATC.fullmatch(dotless) and not _IS_ICD.search(prefix) else []
    elif stated and system not in ("icd", f"icd{stated[1]}"):
        lengths = []
    elif "proc" in prefix.lower():
        is_nine = system != "icd10" and _ICD9_PROCEDURE.fullmatch(leaf)
        is_ten = system != "icd9" and _ICD10_PROCEDURE.fullmatch(leaf)
        lengths = [2, 3] if is_nine else [1, 2, 3, 4] if is_ten else []
    else:
        named = code if stated or system == "icd" else f"{system}/{code}"
        found = (any_prefix or _may_be_icd(prefix)) and icd_of(named, any_prefix=True)
        lengths = []
        if found:
            lengths = list(range(4 if found[0] == "icd9" and dotless[0] == "E" else 3, 7))
            ranges = list(_CHAPTERS[found[0]])
            chapters = [ranges[max(bisect_right(ranges, f"{dotless[: lengths[0]]}.") - 1, 0)]]
    dot = leaf.find(".") if "." in leaf else len(leaf)
    stems = [
        f"{dotless[:dot]}.{dotless[dot:length]}" if length > dot else dotless[:length]
        for length in lengths
        if length < len(dotless)
    ]
    return tuple(prefix + stem for stem in chapters + stems)


def fits_both_versions(code: str) -> bool:
    prefix, leaf = split_code(code)
    return bool(_IN_BOTH.fullmatch(leaf)) and _may_be_icd(prefix) and not _VERSION.search(prefix)


def chapter_title(code: str) -> str | None:
    leaf = split_code(code)[1]
    return _CHAPTERS["icd10"].get(leaf) or _CHAPTERS["icd9"].get(leaf)


def _may_be_icd(prefix: str) -> bool:
    return not prefix or bool(_IS_ICD.search(prefix))
