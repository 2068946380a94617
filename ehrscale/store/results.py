"""The records of models, their evaluations, and studies.

The names of all fields are keys in stored JSON, so none can be renamed, and a new one needs a
default.
"""

from typing import Any

from ehrscale.core.terms import LabelType
from ehrscale.store.records import (
    CohortRecord,
    EventsRecord,
    Part,
    Record,
)


class LearnedRule(Record):
    """One rule of a model that is a list of rules.

    Attributes:
        conditions: In words. All must hold.
        rows: The training rows that it takes, and no earlier rule does.
        cases: How many of those are positive.
    """

    conditions: list[str]
    rows: int
    cases: int


class ModelRecord(Record):
    """A trained model.

    Attributes:
        spec: Its learner's settings, defaults included.
        label_type: The type of the labels that it learned.
        classes: Those of the training rows, sorted. Empty unless the labels are classes.
        rounds: How many rounds of training it keeps.
        stopped_on: The rows that chose the rounds: "tuning", or "drawn" from training. None
            without early stopping.
        columns: The features that it reads, in its order.
        weights: The model itself, in its learner's format.
        rules: The model in words, if it is a list of rules.
        tuned: The settings that a search changed.
        calibration: The parameters of the map from scores to risks, if there is one.
        chosen_threshold: The threshold that was chosen on the tuning rows, if one was.
        made_up_scores: If scoring runs a user's code, what that gave for some made-up rows.
    """

    spec: dict[str, Any]
    label_type: LabelType
    classes: list[str]
    rounds: int
    stopped_on: str | None
    columns: Part
    weights: Part
    rules: list[LearnedRule] = []
    tuned: dict[str, Any] = {}
    calibration: dict[str, list[float]] | None = None
    chosen_threshold: float | None = None
    made_up_scores: list[float] = []

    @property
    def threshold(self) -> float:
        """The risk from which a prediction is true."""
        if self.chosen_threshold is not None:
            return self.chosen_threshold
        setting = self.spec["threshold"]
        # The setting still names a criterion if there were too few rows to choose on.
        return 0.5 if isinstance(setting, str) else float(setting)


class Alerts(Record):
    """How repeated predictions did, counted by stay.

    Attributes:
        events: Stays that have the outcome.
        caught: Those of them in which an alert came in time.
        median_lead_hours: From the first such alert to the onset. None if that is unknown.
        false_per_patient_day: Alerts on negative rows. None if the rows span no time.
        has_onsets: Whether onsets are known. If not, an alert that counts as a catch may have
            come too late.
    """

    events: int
    caught: int
    median_lead_hours: float | None
    false_per_patient_day: float | None
    has_onsets: bool = False


class Evaluation(Record):
    """How well some scores predict labels that they were not learned from.

    Attributes:
        rows: How many rows were scored.
        class_counts: How many of them have each label. Empty for numbers.
        metrics: None where the labels leave one undefined.
        intervals: The 95% interval of each metric that has one.
        facts: Whatever else the learner reports.
        alerts: Only for repeated predictions in a stay.
        comparators: Each existing score on the rows that have it, with the model's gain.
        shortcuts: What each shortcut predicts alone, with the model's gain.
        giveaways: Columns that may leak the label, with the AUROC that each has alone.
    """

    rows: int
    class_counts: dict[str, int]
    metrics: dict[str, float | None]
    intervals: dict[str, tuple[float, float]] = {}
    facts: dict[str, float] = {}
    alerts: Alerts | None = None
    comparators: dict[str, Evaluation] = {}
    shortcuts: dict[str, Evaluation] = {}
    giveaways: dict[str, float] = {}


class Dataset(Record):
    """Events and a cohort on which a study tried candidates.

    Attributes:
        name: The levels that chose it. Empty if the study has only one.
        events: As a pipeline would store them.
        cohort: With its own splits, and not the folds.
        rows: How many rows could be in a fold.
        left_out: How many of those are in none, because a subject or a group would be divided.
        shortcuts: What each shortcut predicts alone.
    """

    name: str
    events: EventsRecord
    cohort: CohortRecord
    rows: int
    left_out: int
    shortcuts: dict[str, Evaluation] = {}


class StudyResult(Record):
    """How one candidate, or one comparator, did on one data set.

    Attributes:
        dataset: The levels of `across`. Empty if the study has none.
        candidate: The levels of `grid`, or the comparator's name.
        levels: By factor. A comparator has none.
        evaluation: Means over the folds. The metric `behind_best` is the difference from the
            best candidate.
        facts: Of its models, as means over the folds.
        predictions: By repeat, and then by fold.
        is_partial: Whether it is a comparator that only some rows have. Those take no rank.
    """

    dataset: str
    candidate: str
    levels: dict[str, str]
    evaluation: Evaluation
    facts: dict[str, float]
    predictions: list[Part]
    is_partial: bool


class StudyRecord(Record):
    """A study's design, data and results.

    Attributes:
        spec: The study as it was written.
        factors: The keys of its `grid`.
        metric: What ranks the candidates.
        folds: In each repeat.
        repeats: How often the rows were divided into folds.
        group_by: In words, the attributes whose groups no fold divides.
        datasets: At least one.
        results: The candidates, and then the comparators.
        scores: A row of metrics for each result and fold.
    """

    spec: dict[str, Any]
    factors: list[str]
    metric: str
    folds: int
    repeats: int
    group_by: str | None
    datasets: list[Dataset]
    results: list[StudyResult]
    scores: Part
