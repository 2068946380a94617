"""Names of columns that must not go unread: that would lose values, mix units or see the future."""

import re

_RECORDING = (
    "record|report|result|(?<!c)enter|entry|verif|store|known|filed|filing|signed|releas|finali[sz]"
    "|validat|authori[sz]|approv|issued|creat(e|ion)|updat|modif|revis|avail|post(ed|ing)|document"
    "|logged|insert|loaded|receiv|transcri|submit|billed|billing"
    "|save|coded|process|paid|amend|correct"
)
_RECORDED = (
    "recorded|reported|resulted|entered|verified|stored|filed|signed|released|finali[sz]ed"
    "|validated|authori[sz]ed|issued|created|updated|modified|revised|posted|documented|logged"
)
_TIME = "time|date|timestamp|offset|instant|dttm|dtm|dtc|dts"
# These are too short to count inside a word.
_SHORT_TIME = "(_|(?<=ed))(at|on|dt|ts|tm|day|when)"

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
