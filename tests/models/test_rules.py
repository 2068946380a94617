import numpy as np
import pytest

from ehrscale.models import C45
from ehrscale.models.learners.rules.conditions import Binned
from tests.support import day, windowed


@pytest.fixture
def planted(project):
    """The outcome is A with B, or a high K, but for one label in twenty."""
    random = np.random.default_rng(0)
    has, level = random.random((1500, 6)) < 0.4, random.integers(1, 11, 1500)
    labels = ((has[:, 0] & has[:, 1]) | (level > 9)) ^ (random.random(1500) < 0.05)
    events = [(int(s), day(1), "ABCDEF"[code]) for s, code in np.argwhere(has)]
    project.events(*events, *[(s, day(1), "K", float(v)) for s, v in enumerate(level)])
    project.labels(
        *[(s, day(2), "train" if s < 1000 else "test", bool(v)) for s, v in enumerate(labels)]
    )
    return lambda kind, **more: project.run(
        windowed("all", ["present", "last"]), model={"kind": kind, **more}
    )


def test_ripper_finds_the_planted_rules(planted):
    result = planted("ripper")
    assert {frozenset(rule.conditions) for rule in result.manifest.model.rules} == {
        frozenset({"[A: recorded so far]", "[B: recorded so far]"}),
        frozenset({"[K: latest value] is above 9.5"}),
        frozenset(),
    }
    assert "rules 3, features used 3" in str(result)
    assert "[K: latest value] is above 9.5" in result.store.report("p")


@pytest.mark.parametrize("kind", ["ripper", "c45"])
def test_each_rule_has_its_coverage_and_its_own_risk(planted, kind):
    result = planted(kind)
    rules, risks = (
        result.manifest.model.rules,
        result.model.predict(split="train")["predicted_boolean_probability"],
    )
    assert result.metrics["accuracy"] > 0.93
    assert len(rules) <= 5
    assert min(rule.rows for rule in rules) >= 20
    assert sorted(risks) == pytest.approx(
        sorted(r.cases / r.rows for r in rules for _ in range(r.rows))
    )
    assert min(rule.rows for rule in planted(kind, min_coverage=0.15).manifest.model.rules) >= 150


def test_pessimistic_errors_are_quinlans():
    """His example: leaves of 6, 9 and 1 rows with no error are worse than one of 16 with one."""
    data = Binned.of(np.zeros((16, 1)), np.arange(16) == 15)
    errors = [C45()._expected_errors(data, None, np.arange(rows)) for rows in (6, 9, 1)]
    assert errors == pytest.approx([6 * 0.206, 9 * 0.143, 0.750], abs=0.005)
    assert C45()._expected_errors(data, None, np.arange(16)) < sum(errors)


@pytest.mark.parametrize("kind", ["ripper", "c45"])
def test_with_nothing_selected_it_predicts_the_majority(project, kind):
    project.events(*[(s, day(1), "A") for s in range(12)])
    project.labels(*[(s, day(2), "train" if s < 8 else "test", s % 4 == 0) for s in range(12)])
    result = project.run({"kind": "patterns", "selection": "jep"}, model={"kind": kind})
    assert set(result.model.predict()["predicted_boolean_probability"]) == {0.25}
    assert result.model.score([{"time": day(1), "code": "A"}], day(2)).row(0)[-2:] == (False, 0.25)
    assert "Who was studied" in project.store.report("p", min_count=1)


def test_a_rule_says_where_missing_values_go(project):
    """The outcome is a high K. Its mean is low, so a missing one lies on the low side."""
    levels = [9 if subject % 5 == 0 else subject % 4 for subject in range(400)]
    measured = [(s, day(1), "K", level) for s, level in enumerate(levels) if s % 7 or level == 9]
    project.events(*measured, *[(subject, day(1), "seen") for subject in range(400)])
    project.labels(*[(s, day(2), "train", level < 9) for s, level in enumerate(levels)])
    model = project.run(windowed("all", "last"), model={"kind": "c45"}).manifest.model
    conditions = {condition for rule in model.rules for condition in rule.conditions}
    assert "[K: latest value] is at most 6 or missing" in conditions
