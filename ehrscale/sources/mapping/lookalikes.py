"""Names that suggest a value, a unit or a recording time.

A run stops if such a column would go unread, since that would lose values, mix units, or let
predictions see the future.
"""

import re

from ehrscale.sources.readers.headers import plain_name

# These stems suggest a recording time when they stand beside a word for a time.
_RECORDING = (
    "record|report|result|(?<!c)enter|entry|verif|store|known|filed|filing|signed|releas|finali[sz]"
    "|validat|authori[sz]|approv|issued|creat(e|ion)|updat|modif|revis|avail|post(ed|ing)|document"
    "|logged|insert|loaded|receiv|transcri|submit|billed|billing"
    "|save|coded|process|paid|amend|correct"
)
# These words suggest one by themselves.
_RECORDED = (
    "recorded|reported|resulted|entered|verified|stored|filed|signed|released|finali[sz]ed"
    "|validated|authori[sz]ed|issued|created|updated|modified|revised|posted|documented|logged"
)
_TIME = "time|date|timestamp|offset|instant|dttm|dtm|dtc|dts"
# These are too short to count inside a word.
_SHORT_TIME = "(_|(?<=ed))(at|on|dt|ts|tm|day|when)"

# By role, a pattern for a column's plain name.
LOOKALIKES = {
    "value": re.compile(
        r"(numeric_?|lab_?|result_?)?(value|val|result|measurement|amount)(_?num|_as_number)?"
    ),
    "unit": re.compile(
        r"(value|result|lab|dose)?_?(units?|uom)|units?_(of_measure(ment)?|source_value)|ucum(_code)?"
    ),
    "known_time": re.compile(
        rf".*({_RECORDING}).*({_TIME}|{_SHORT_TIME})(_?(utc|local|ms|\d+))?"
        rf"|({_TIME}|dt|when)_?(of_)?.*({_RECORDING}).*"
        rf"|((last|first|lab|result|note)_?)?({_RECORDED})|last_?update"
    ),
}


def resembles(name: str, pattern: re.Pattern[str]) -> bool:
    """Test a column's name against one of `LOOKALIKES`.

    Args:
        name: As the file spells it. `ResultDt` is tried as `resultdt` and as `result_dt`.
        pattern: A pattern for plain names.

    Returns:
        Whether either spelling matches in full.
    """
    in_words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return any(pattern.fullmatch(plain_name(spelling)) for spelling in (name, in_words))
