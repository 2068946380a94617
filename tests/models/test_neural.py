import io
import json

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_matrix
from scipy.special import logit
from scipy.stats.contingency import relative_risk as scipys_risk
from sklearn.metrics import roc_auc_score

import ehrscale
from ehrscale.core.errors import SpecError, StoreError
from ehrscale.models.learners.neural import layers, spec
from ehrscale.models.learners.neural.fitting import fit
from ehrscale.query.risks import relative_risk
from tests.support import REPOSITORY, Project, day, synthetic

PLANTED = set(zip((1, 0, 4, 2, 1, 5), (2, 6, 10, 14, 18, 22), strict=True))
IMPLANT = REPOSITORY / "pipelines/synthetic_implant.yaml"


def test_the_losses_and_scores_of_the_method():
    x, logits = np.array([1.0, 0, 0, 1]), logit([0.9, 0.2, 0.1, 0.6])
    cases = ("filter", True), ("inverse", True), ("filter", False), ("inverse", False)
    losses = [layers.cross_entropy(layers.reconstruction_target(o, x, p), logits) for o, p in cases]
    assert np.array(losses) == pytest.approx([0.944690, 0.944690, 3.547380, 7.130899], abs=1e-5)
    scores = [
        layers.reconstruction_score(objective, x, logits) for objective in ("filter", "inverse")
    ]
    assert np.array(scores) == pytest.approx([0.45, -0.236173], abs=1e-6)


def test_relative_risks():
    found = relative_risk(*np.array([[30, 100, 40, 200], [0, 9, 4, 19], [0, 0, 4, 19]]).T)
    assert [own[0] for own in found.values()] == pytest.approx([1.5, 0.997469, 2.255709])
    assert found["relative_risk"][1] == pytest.approx(0.5 / 10 / (4.5 / 20))
    assert np.isnan(found["relative_risk"][2])


def example_one(seed, decoy=False, **settings):
    """The paper's: its AUROC, and the six cells that lead each form of the explanation."""
    random = np.random.default_rng(seed)
    cells, labels = random.random((1000, 7, 26)) < 0.03, np.arange(1000) % 2.0
    for code, window in PLANTED:
        cells[1::2, code, window] = True
    if decoy:
        cells[:, 6] = random.random((1000, 26)) < 0.7
    rows = csr_matrix(cells[:, :, ::-1].reshape(1000, -1), dtype=np.float32)
    learner = ehrscale.Autoencoder(seed=seed, epochs=100, **settings)
    feeds = [lambda own=own: iter([(rows[own], labels[own])]) for own in np.s_[:720, 720:800]]
    model = learner.load(fit(learner, 26, *feeds, lambda: None).content, 1)
    top = {c.name: np.argsort(-c.to_numpy())[:6] for c in model.explanation()}
    leading = {name: {(i // 26, 25 - i % 26) for i in own} for name, own in top.items()}
    return roc_auc_score(labels[800:], model.scores(rows[800:])), leading


@pytest.mark.parametrize(
    ("variant", "objective", "seed"),
    [
        *(("plain", "filter", seed) for seed in range(5)),
        ("denoising", "filter", 0),
        ("variational", "inverse", 0),
    ],
)
@pytest.mark.slow
def test_the_planted_cells_lead_the_explanation(objective, variant, seed):
    area, leading = example_one(seed, objective=objective, variant=variant)
    assert area >= 0.95
    assert leading["element"] == leading["contrast"] == PLANTED


@pytest.mark.slow
def test_a_common_code_does_not_mislead_the_contrast():
    assert example_one(0, decoy=True)[1]["contrast"] == PLANTED
    _, leading = example_one(0, decoy=True, objective="inverse", variant="variational")
    assert leading["contrast"] == PLANTED
    assert not leading["element"] & PLANTED


@pytest.fixture(scope="module")
def implant(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("implant"))
    small = {"features.pathway.max_codes": 60, "features.pathway.hierarchy": [], "model.epochs": 10}
    return project, lambda **more: project.run_spec(IMPLANT, overrides=small | more)


@pytest.mark.slow
def test_the_planted_factors_have_the_highest_relative_risks(implant):
    project, result = implant[0], implant[1]()
    assert result.metrics["auroc"] > 0.65
    assert result.metrics["observed_over_expected"] == pytest.approx(1, abs=0.2)
    top = result.model.explanation().sort("contrast").unique("code", keep="last")
    assert ("DIAGNOSIS//Y28.4", "0-30d") in top.top_k(2, by="contrast")["code", "window"].rows()
    risks = result.model.relative_risks()
    assert set(risks.head(2).select("code", "period").rows()) == {
        ("DRUG//L14AA01", "recurrent"),
        ("DIAGNOSIS//Y28.4", "last window"),
    }
    first, rows = risks.row(0, named=True), result.features.select(split="held_out").to_polars()
    own = result.features.columns.filter(code=first["code"])["name"]
    amount = rows.select(own[1:].to_list() if first["period"] == "recurrent" else own[0])
    exposed = amount.sum_horizontal() > amount.sum_horizontal().mean()
    groups = [rows["label"].filter(exposed == side) for side in (True, False)]
    expected = scipys_risk(*(n for group in groups for n in (group.sum(), len(group))))
    assert (first["low"], first["high"]) == pytest.approx(expected.confidence_interval())
    page = project.store.report("synthetic_implant")
    for title in ("Which events matter", "Mean input and", "Relative risks: in the last 30d"):
        assert title in page


def test_a_new_process_predicts_the_same_with_no_pickle(implant):
    project, result = implant[0], implant[1]()
    done = project.cli("predict", result.manifest.reference, "--output", "p.parquet")
    assert done.returncode == 0, done.stderr
    stored = pl.read_parquet(project.folder / "p.parquet").sort("subject_id")
    assert stored.equals(result.model.predict())
    content = (project.folder / "store" / result.manifest.model.weights.path).read_bytes()
    arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
    assert json.loads(str(arrays["spec"]))["kind"] == "autoencoder"
    events = project.stored_events(result).filter(subject_id=stored["subject_id"][70])
    alone = result.model.score(events, stored["prediction_time"][70])
    assert alone["predicted_boolean_probability"][0] == stored["predicted_boolean_probability"][70]


@pytest.mark.parametrize("layer", ["dense", "bilstm"])
@pytest.mark.slow
def test_the_networks_learn(implant, layer):
    result = implant[1](model={"kind": "network", "layer": layer, "epochs": 6})
    assert result.metrics["auroc"] > 0.62
    with pytest.raises(StoreError, match="name the `features`"):
        result.model.relative_risks()


def test_other_columns_are_refused(project):
    with pytest.raises(SpecError, match="every block must be windowed"):
        project.run_spec(synthetic(model={"kind": "autoencoder"}))


def test_without_the_extra_it_says_what_to_install(project, monkeypatch):
    monkeypatch.setattr(spec, "find_spec", lambda name: None)
    with pytest.raises(SpecError, match=r"ehrscale\[neural\]"):
        project.run_spec(synthetic(model={"kind": "autoencoder"}))


@pytest.mark.slow
def test_on_a_cluster_one_worker_trains_the_same_model(implant, tmp_path, scheduler):
    small = {"events.subjects": 300, "features.pathway.max_codes": 5, "model.epochs": 1}
    here = implant[0].run_spec(IMPLANT, overrides=small | {"partitions": 4})
    spread = small | {"partitions": 2}
    there = Project(tmp_path).run_spec(IMPLANT, overrides=spread, scheduler=scheduler)
    assert there.model.predict().equals(here.model.predict())


def test_a_network_trains_for_its_epochs_on_binary_inputs(project):
    project.events(*[(s, day(1), "AB"[s % 2]) for s in range(100) for _ in range(1 + s % 3)])
    project.labels(*[(subject, day(2), "train", subject % 2 == 0) for subject in range(100)])
    block = {"kind": "windowed", "lookback": "4d", "step": "2d", "aggregations": "count"}
    model = {"kind": "autoencoder", "epochs": 5, "early_stopping": None, "scaling": "binary"}
    result = project.run(block, events={"repeated_rows": "keep"}, model=model)
    assert result.manifest.model.rounds == 5
    # How often a code was recorded makes no difference, so there is one risk for each code.
    assert result.model.predict()["predicted_boolean_probability"].round(5).n_unique() == 2
