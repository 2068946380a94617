"""Tables with a `key`: corrections and deletions, as files really give them."""

from datetime import datetime

import polars as pl
import pytest

from ehrscale.core.errors import DataError, SpecError
from tests.support import cohort_of, day, windowed

HEADER = "subject_id,id,time,code,numeric_value,known_time,status\n"
KEYED = {"key": "id", "deleted": {"status": "void"}}
TAKEN = day(1)
BLOCK = windowed("all", ["count", "mean"])


def row(value, known, key="r1", status="final", time=TAKEN, code="K"):
    cells = 1, key, time, code, value, day(known) if known else None, status
    return ",".join("" if cell is None else str(cell) for cell in cells) + "\n"


def means(project, *files, header=HEADER, **options):
    """The mean of K on days 2, 4 and 6."""
    for number, rows in enumerate(files):
        project.write(f"events/{number}.csv", header + "".join(rows))
    project.labels(*[(1, day(number)) for number in (2, 4, 6)])
    return project.table(BLOCK, table=KEYED | options)["w/K/all/mean"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([[row(9, 1), row(4, 3)]], [9, 4, 4]),
        ([[row(4, 3)], [row(9, 1)]], [9, 4, 4]),
        ([[row(9, 1)], [row(4, 3)], [row(4, 5, status="void")]], [9, 4, None]),
        ([[row(9, 1)], [row(None, 3, status="void", time=None, code=None)]], [9, None, None]),
        ([[row(9, 1), row(9, 3, status="void"), row(5, 5)]], [9, None, 5]),
        ([[row(9, 1), row(4, 1)]], [4, 4, 4]),
        ([[row(9, None)], [row(4, None)]], [4, 4, 4]),
        ([[row(9, 1), row(9, 3, code="NA+")]], [9, None, None]),
        ([[row(9, 1), row(9, 3, time=day(5))]], [9, None, 9]),
        ([[row(9, 1)], [row(9, 1)]], [9, 9, 9]),
        ([[row(9, 1, key="7")], [row(4, 3, key="007")]], [9, 4, 4]),
        ([[row(9, 1, key="A7"), row(4, 3, key="0A7")]], [9, 6.5, 6.5]),
        ([[row(9, 1, key="7")], [row(4, 3, key="7.0")]], [9, 4, 4]),
        ([[row(9, 1, key=None), row(4, 3, key=None)]], [9, 6.5, 6.5]),
    ],
)
def test_a_prediction_sees_the_latest_revision_that_was_known(project, files, expected):
    assert means(project, *files) == expected


@pytest.mark.parametrize(
    ("value", "options"), [(99, {"ranges": {"K": [1, 10]}}), (-1, {"missing": "-1"})]
)
def test_a_correction_that_gives_no_event_still_hides_the_old_value(project, value, options):
    assert means(project, [row(9, 1), row(value, 3)], **options) == [9, None, None]


def test_a_filter_never_drops_a_deletion(project):
    rows = [row(9, 1), row(9, 3, status="void"), row(2, 1, key="r2", status="preliminary")]
    assert means(project, rows, where={"status": "final"}) == [9, None, None]


def test_a_delay_does_not_reorder_revisions(project):
    rows = [row(9, None, time=day(1, 5)), row(4, None, time=day(1))]
    assert means(project, rows, known_after="1h") == [4, 4, 4]


def test_a_row_of_a_wide_table_replaces_all_the_events_of_the_last(project):
    header = "subject_id,id,time,K,NA+,known_time,status\n"
    rows = [f"1,a,{day(1)},9,140,{day(1)},final\n", f"1,a,{day(1)},,141,{day(3)},final\n"]
    assert means(project, rows, header=header, columns="*") == [9, None, None]
    assert set(project.store.features("p").columns["code"]) == {"K", "NA+"}


def test_equal_keys_of_two_tables_or_two_subjects_are_different_events(project):
    project.write("a.csv", HEADER + row(9, 1) + "2" + row(1, 3)[1:])
    project.write("b.csv", HEADER + row(4, 3))
    project.labels((1, day(6)))
    tables = [{"path": str(project.folder / name), "key": "id"} for name in ("a.csv", "b.csv")]
    assert project.table(BLOCK, table={}, events={"tables": tables})["w/K/all/mean"] == [6.5]


def test_rows_are_accounted_for_and_fresh_events_are_read_alike(project):
    rows = [row(9, 1), row(4, 3), row(7, 1, key="r2"), row(None, 5, key="r2", status="void")]
    stored = means(project, rows)
    summary = project.store.describe("p")["events"]
    assert (summary["stored"], summary["left_out"]) == (3, {"a deletion": 1})
    assert pl.concat(project.store.events("p").batches())["numeric_value"].to_list() == [4]
    fresh = pl.read_csv(project.folder / "events/0.csv", infer_schema=False)
    computed = project.store.features("p").compute(fresh, [day(2), day(4), day(6)])
    assert computed["w/K/all/mean"].to_list() == stored == [8, 5.5, 4]


def test_labels_go_by_the_truth_and_rules_by_what_was_known(project):
    def rows(subject, *revisions):
        visit = row(None, 2, key="v", time=day(2), code="VISIT")
        return "".join(f"{subject}{line[1:]}" for line in (visit, *revisions))

    content = rows(1, row(9, 3, time=day(3)), row(4, 4, time=day(3)))  # A false alarm.
    content += rows(2, row(4, 3, time=day(3)), row(9, 9, time=day(3)))  # A missed outcome.
    content += rows(3, row(1, 1), row(4, 5))  # It looked too low at the visit.
    content += rows(4, row(None, 8, key="v", time=day(2), code="VISIT"))  # The visit was resent.
    project.write("events/0.csv", HEADER + content)
    cohort = {"kind": "outcome", "index": "VISIT", "outcome": {"codes": "K", "above": 6}}
    cohort |= {"horizon": "3d", "follow_up": "complete", "exclude": {"codes": "K", "below": 2}}
    result = project.run_spec(project.pipeline(table=KEYED) | {"cohort": cohort})
    found = cohort_of(project, result).select("subject_id", "prediction_time", "label").rows()
    assert found == [(1, day(2), False), (2, day(2), True), (4, day(2), False)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": None}, "`deleted` needs `key`"),
        ({"one_per": "id"}, "`key` or `one_per`"),
        ({"key": "{id}-{code}"}, "as a list"),
    ],
)
def test_options_that_do_not_go_together(project, options, message):
    with pytest.raises(SpecError, match=message):
        means(project, [row(9, 1)], **options)


def test_without_recording_times_a_delay_or_a_month_does_not_outrank_a_later_row(project):
    rows = [row(9, None), row(9, None, status="void"), row(4, None, key="r2")]
    assert means(project, rows, known_after="1h") == [4, 4, 4]
    rows = [row(9, None, time="2023-12"), row(4, None, time="2023-12-15")]
    assert means(project, rows, precision="mixed") == [4, 4, 4]


def test_a_deletion_with_no_key_is_set_aside(project):
    with pytest.raises(DataError, match="line 3: it is a deletion, and its key is empty"):
        means(project, [row(9, 1), row(9, 3, key=None, status="void")])


def birth(year, known, **more):
    return row(None, known, key="b", time=datetime(year, 1, 1, 8), code="MEDS_BIRTH", **more)


def test_a_birth_that_is_corrected_later_changes_no_earlier_feature(project):
    early = row(9, 1, key="r2", time=datetime(1990, 1, 1, 8))
    assert means(project, [birth(2000, 1), birth(1950, 5), early, row(4, 1)]) == [4, 4, 6.5]


def test_a_birth_that_is_entered_again_later_changes_no_earlier_feature(project):
    early = row(9, 1, key="r2", time=datetime(1990, 1, 1, 8))
    births = [birth(2000, 1), birth(2000, 3, status="void"), birth(1950, 5)]
    assert means(project, [*births, early, row(4, 1)]) == [4, 6.5, 6.5]


def enrolment(start, known):
    return row(None, known, key="e", time=day(start), code="OBSERVATION_START")


@pytest.mark.parametrize(
    ("rule", "rows", "kept"),
    [
        ({"age": {"min": 18}}, [birth(1950, 5), row(9, 1), row(4, 5)], [2, 6]),
        ({"history": "5d"}, [enrolment(1, 1), enrolment(-9, 4)], [6]),
        ({"history": "5d"}, [enrolment(-9, 1), enrolment(3, 4)], [2]),
        ({"age": {"min": 18}}, [birth(2015, 1), birth(1950, 4)], [6]),
        ({"age": {"min": 18}}, [birth(1950, 1), birth(1950, 4, status="void")], [2]),
        ({"history": "5d"}, [row(1, 1, time=day(-9)), row(1, 4, time=day(-9), status="void")], [2]),
    ],
)
def test_age_and_history_go_by_what_stood_at_the_prediction(project, rule, rows, kept):
    visits = [row(None, number, key=number, time=day(number), code="VISIT") for number in (2, 6)]
    outcome = row(None, 30, key="o", time=day(30), code="END")
    project.write("events/0.csv", HEADER + "".join([*rows, *visits, outcome]))
    cohort = {"kind": "outcome", "index": "VISIT", "outcome": "END", "horizon": "1d"}
    cohort |= {"follow_up": "complete", "include": rule}
    result = project.run_spec(project.pipeline(table=KEYED) | {"cohort": cohort})
    assert cohort_of(project, result)["prediction_time"].to_list() == list(map(day, kept))


def recorded(value, known_time, status="final"):
    return f"1,r1,{TAKEN},K,{value},{known_time},{status}\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([[row(1, 1), recorded(9, day(3).date())], [recorded(9, day(3), "void")]], [1, None, None]),
        ([[recorded(9, day(3).date())], [recorded(4, day(3))]], [None, 4, 4]),
        ([[recorded(9, day(3))], [recorded(4, day(3).date())]], [None, 4, 4]),
        ([[row(4, 2), recorded(9, day(2, -2)), recorded(5, day(2).date())]], [4, 5, 5]),
        ([[recorded(4, day(3))], [recorded(9, day(1).date())]], [9, 4, 4]),
        ([[recorded(9, day(4, -2))], [recorded(5, day(4).date())], [row(4, 4)]], [None, 4, 4]),
    ],
)
def test_revisions_of_one_day_go_by_their_place_if_one_has_only_a_date(project, files, expected):
    assert means(project, *files, precision="mixed") == expected


@pytest.mark.parametrize(
    ("flag", "cell", "last"),
    [(True, "1", None), (1, "TRUE", None), (True, "Y", None), (True, "0", 9), ("N", "F", 9)],
)
def test_a_flag_deletes_in_any_spelling(project, flag, cell, last):
    rows = [row(9, 1, status=None), row(9, 3, status=cell)]
    assert means(project, rows, deleted={"status": flag}) == [9, last, last]


@pytest.mark.parametrize(
    ("rows", "untimed", "options"),
    [
        ([row(9, 1)], row(9, None, status="void"), {}),
        ([row(9, None), row(4, 3)], row(9, None, status="void"), {}),
        ([row(9, 3)], row(4, None), {}),
        ([row(9, 3)], row(55, None), {"ranges": {"K": [1, 10]}}),
        ([row(9, 1)], recorded(9, "1900-01-01", "void"), {"missing": "1900-01-01"}),
    ],
)
def test_a_revision_needs_a_recording_time_if_its_event_has_one(project, rows, untimed, options):
    with pytest.raises(DataError, match=r"1\.csv, line 2: this row corrects or deletes an event"):
        means(project, rows, [untimed], **options)


@pytest.mark.parametrize("known", [day(3), day(3).date()])
def test_a_deletion_follows_its_event_though_its_path_sorts_first(project, known):
    other = row(1, 1, key="r2")
    assert means(project, [recorded(9, known, "void")], [row(9, 3), other]) == [1, 1, 1]


@pytest.mark.parametrize(
    ("key", "first", "second"),
    [
        ("id", "2024-01-01T10:30", "2024-01-01 10:30:00.000"),
        ("id", "0F8FAD5B-D9CB-469F-A165-70867728950E", "0f8fad5b-d9cb-469f-a165-70867728950e"),
        (["time", "code"], "a", "b"),
    ],
)
def test_a_key_matches_in_another_exports_spelling(project, key, first, second):
    files = [row(9, 1, key=first)], [row(4, 3, key=second, time="2024/01/01 12:00")]
    assert means(project, *files, key=key) == [9, 4, 4]


def test_a_join_never_drops_a_deletion(project):
    join = {
        "path": str(project.write("known.csv", "code\nK\n")),
        "on": "code",
        "only_matched": True,
    }
    rows = [row(9, 1), row(None, 3, status="void", code=None)]
    assert means(project, rows, join=join) == [9, None, None]


def test_a_nightly_file_with_padded_subjects_is_refused(project):
    with pytest.raises(DataError, match="differ only by leading zeros"):
        means(project, [row(9, 1)], ["00" + row(4, 3)])


def test_numbers_in_paths_are_ordered_as_numbers(project):
    assert means(project, *[[row(number, None)] for number in range(11)]) == [10, 10, 10]


def test_a_pending_result_is_no_deletion(project):
    assert means(project, [row(-1, None)], [row(4, 3)], missing="-1") == [None, 4, 4]
    assert project.store.describe("p")["events"]["idle_deletions"] == 0


def test_deletions_that_match_nothing_are_counted_until_their_event_comes(project):
    files = [[row(9, 1)], [row(2, 3, key="r2", status="void")]]
    means(project, *files)
    assert project.store.describe("p")["events"]["idle_deletions"] == 1
    assert means(project, *files, [row(2, 1, key="r2")]) == [5.5, 9, 9]
    assert project.store.describe("p")["events"]["idle_deletions"] == 0


def test_a_table_of_nothing_but_deletions_is_refused(project):
    project.write("a.csv", HEADER + row(9, 1))
    project.write("b.csv", HEADER + row(9, 3, status="void"))
    project.labels((1, day(6)))
    tables = [{"path": str(project.folder / name)} | KEYED for name in ("a.csv", "b.csv")]
    with pytest.raises(DataError, match=r"b\.csv has deletions, and its table has no events"):
        project.table(BLOCK, table={}, events={"tables": tables})


def test_a_kidney_cohort_goes_by_the_readings_that_stood_at_the_prediction(project):
    def stay(subject, *first_reading):
        later = row(1, 8, key="r2", time=day(8))
        return "".join(f"{subject}{line[1:]}" for line in (*first_reading, later))

    content = stay(1, row(9, 1), row(1, 7))  # It looked like end-stage disease.
    content += stay(2, row(1, 1), row(9, 7))  # That showed only later.
    project.write("events/0.csv", HEADER + content)
    cohort = {"kind": "acute_kidney_injury", "creatinine": "K"}
    result = project.run_spec(project.pipeline(table=KEYED) | {"cohort": cohort})
    assert cohort_of(project, result)["subject_id"].to_list() == [2]
