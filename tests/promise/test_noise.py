"""With outcomes drawn independently of the records, nothing is found. All data are made up."""

import numpy as np
import polars as pl
import pytest

import ehrscale
from ehrscale.cohorts import Cohort
from ehrscale.core.spec import is_built_in, tagged_subclasses
from ehrscale.features import Family
from tests.promise.helpers import YEAR, page_of
from tests.support import Project, windowed

SUBJECTS, RISK, DAYS = 30_000, 0.1, 1826
FIRST_DAY, LAST_DAY = np.datetime64("2016-01-01", "us"), "2020-12-31"


class Records:
    """Subjects with eight visits each, of which some are frail."""

    def __init__(self, seed, subjects=SUBJECTS):
        self.random, self.ids, self._events = np.random.default_rng(seed), np.arange(subjects), []
        self.is_case, self.is_frail = self.share(RISK), self.share(0.5)
        self.add("MEDS_BIRTH", self.days(-30_000, -10_000))
        self.add("frail", -1, self.is_frail)
        for _ in range(8):
            self.add("visit", self.days(-DAYS, DAYS), value=self.random.normal(size=subjects))

    def share(self, share):
        return self.random.random(len(self.ids)) < share

    def days(self, first, last):
        return self.random.uniform(first, last, len(self.ids))

    def times(self, days):
        return FIRST_DAY + (np.broadcast_to(days, len(self.ids)) * 86400).astype("m8[s]")

    def add(self, code, days, among=True, value=np.nan):
        """An extract holds nothing from after its last day."""
        columns = {"subject_id": self.ids, "time": self.times(days), "code": code}
        events = pl.DataFrame(columns).with_columns(numeric_value=value)
        self._events.append(events.filter(np.broadcast_to(among & (days < DAYS + 1), len(events))))

    def write(self, project):
        project.write("events/0.parquet", pl.concat(self._events))


def given_labels(records, project):
    rows = {"subject_id": records.ids, "prediction_time": records.times(records.days(0, DAYS))}
    path = project.write("given.parquet", pl.DataFrame(rows | {"boolean_value": records.is_case}))
    return {"kind": "labels", "path": path}, RISK


def to_the_last_day(records, project):
    index = records.days(0, DAYS)
    records.add("index", index)
    records.add("outcome", index + records.days(0, 365), records.is_case)
    return YEAR | {"follow_up": LAST_DAY}, RISK


def with_observation_periods(records, project):
    records.add("OBSERVATION_START", -DAYS)
    records.add("OBSERVATION_END", DAYS + 0.99)
    return to_the_last_day(records, project)[0] | {"follow_up": None}, RISK


def with_deaths(records, project):
    """Three in ten die within the year, and half of their outcomes would have come later."""
    index, outcome, death = records.days(0, 1000), records.days(0, 365), records.days(0, 365)
    dies = records.share(0.3)
    records.add("index", index)
    records.add("MEDS_DEATH", index + death, dies)
    records.add("outcome", index + outcome, records.is_case & ~(dies & (death < outcome)))
    return YEAR | {"follow_up": LAST_DAY}, RISK * (1 - 0.3 / 2)


def add_stays(records):
    """Some lose their discharge, and some are still open at the end."""
    start, length = records.days(1500, DAYS), records.days(3, 30)
    records.add("in", start)
    records.add("out", start + length, ~(records.is_frail & records.share(0.3)))
    return start, length


def through_a_stay(records, project):
    start, length = add_stays(records)
    records.add("outcome", start + length * records.days(0, 1), records.is_case)
    return {"kind": "outcome", "index": "in", "outcome": "outcome", "until": "out"}, RISK


def kidney_injury(records, project):
    start, length = add_stays(records)
    for hours in (1, 12, 24):
        records.add("Cr", start + hours / 24, records.share(0.5), 1.0)
    records.add("Cr", start + 2.5, records.is_case | records.share(0.5), 1.0 + records.is_case)
    records.add("N18.6", start + length, records.is_case & records.share(0.3))
    cohort = {"kind": "acute_kidney_injury", "creatinine": "Cr"}
    return cohort | {"admission": "in", "discharge": "out"}, RISK


def adverse_drug_event(records, project):
    for _ in range(5):
        code = np.where(records.share(0.12), "I95.2", "I95.9")
        records.add(code, records.days(0, DAYS))
    return {"kind": "adverse_drug_event", "target": "I95.2"}, 1 - 0.88**5


DESIGNS = {
    "labels": [given_labels],
    "outcome": [to_the_last_day, with_observation_periods, with_deaths, through_a_stay],
    "acute_kidney_injury": [kidney_injury],
    "adverse_drug_event": [adverse_drug_event],
}


def test_every_kind_of_cohort_has_a_design():
    kinds = tagged_subclasses(Cohort, "kind")
    assert set(DESIGNS) == {kind for kind in kinds if is_built_in(kinds[kind])}


@pytest.mark.parametrize("design", [design for designs in DESIGNS.values() for design in designs])
@pytest.mark.slow
def test_a_cohort_at_its_defaults_gives_chance_and_the_true_risk(tmp_path, design):
    intervals, risks = [], []
    for seed in range(5):
        project, records = Project(tmp_path / str(seed)), Records(seed)
        cohort, truth = design(records, project)
        records.write(project)
        features = {"who": {"kind": "demographics"}, "w": {"kind": "windowed"}}
        pipeline = project.pipeline(features=features, model={"kind": "xgboost"})
        result = project.run_spec(pipeline | {"cohort": cohort})
        intervals.append(result.manifest.held_out.intervals["auroc"])
        risks.append(result.model.predict()["predicted_boolean_probability"].mean())
    holding = sum(low <= 0.5 <= high for low, high in intervals)
    print(f"{holding} of 5 hold 0.5; risk {min(risks):.3f} to {max(risks):.3f}, true {truth:.3f}")
    assert holding >= 4
    assert risks == pytest.approx([truth] * 5, abs=0.01)


LEARNING_BLOCKS = {
    "patterns": {"lookback": "5y", "step": "1y", "selection": "frequent"},
    "intervals": {"lookback": "5y", "step": "1y", "support": 0.1},
    "symbolic": {"lookback": "all"},
    "weighted": {"weights": "learned", "bins": ["1y", "2y", "5y"], "trees": 25},
}
PATHWAY = {"kind": "windowed", "lookback": "5y", "step": "1y", "aggregations": "count"}


@pytest.fixture
def noise(project):
    records = Records(0, 3000)
    for number in range(30):  # From rare to common.
        records.add(f"code {number}", records.days(0, DAYS), records.share((number + 1) / 30))
    cohort, _ = given_labels(records, project)
    records.write(project)
    return project.pipeline() | {"cohort": cohort}


def test_every_family_that_learns_has_a_block():
    families = tagged_subclasses(Family, "kind").items()
    learning = {kind for kind, own in families if is_built_in(own) and own.fit is not Family.fit}
    assert learning == set(LEARNING_BLOCKS)


def explanations(page):
    """The titles, if any, of what the page says that a model or a block has found."""
    sections = [
        section
        for section in page.select("section")
        if section.h2.text.startswith(("What it relies on", "Features"))
    ]
    titles = {title.text for section in sections for title in section.select("h3")}
    return titles - {"What is recorded most"}


@pytest.mark.parametrize("kind", LEARNING_BLOCKS)
def test_no_block_shows_what_it_learned_from_noise(project, noise, kind):
    result = project.run_spec(noise | {"features": {"w": {"kind": kind, **LEARNING_BLOCKS[kind]}}})
    assert len(result.features.columns)
    assert explanations(page_of(project)) == set()


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "xgboost"},
        {"kind": "logistic"},
        {"kind": "c45"},
        {"kind": "weighted_forest", "weights": "learned", "trees": 25},
        {"kind": "autoencoder", "epochs": 3},
    ],
    ids=lambda model: model["kind"],
)
def test_no_model_is_explained_on_noise(project, noise, model):
    result = project.run_spec(noise | {"features": {"w": PATHWAY}, "model": model})
    assert "do not show that the model predicts better than chance" in str(result)
    assert explanations(page_of(project)) == set()


@pytest.mark.slow
def test_an_autoencoders_map_of_shuffled_labels_is_blank(project, open_data):
    folder, maps = open_data("physionet2012"), {}
    outcomes = pl.read_csv(folder / "Outcomes-a.txt")
    shuffled = outcomes.with_columns(pl.col("In-hospital_death").shuffle(0))
    for name, labels in {"real": outcomes, "shuffled": shuffled}.items():
        cohort = {"kind": "labels", "path": project.write(f"{name}.csv", labels), "at": "48h"}
        pipeline = ehrscale.Pipeline(
            name=name,
            events={"format": "physionet2012", "path": folder, "sets": "a"},
            cohort=cohort | {"subject": "RecordID", "label": "In-hospital_death"},
            features={"w": windowed(None, lookback="48h", step="4h")},
            model={"kind": "autoencoder", "epochs": 5},
        )
        model = project.run_spec(pipeline).model
        maps[name] = model.explanation()
    real, shuffled = (own["contrast"].to_numpy() for own in maps.values())
    assert abs(np.corrcoef(real, shuffled)[0, 1]) < 0.3
    assert abs(shuffled.mean()) < 0.002
    assert maps["real"]["stands_out"].sum() > 20
    assert not maps["shuffled"]["stands_out"].any()
    assert len(model.relative_risks()) == 2 * 4  # A tenth of 37 codes, for either period.
