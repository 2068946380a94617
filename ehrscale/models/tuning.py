"""A search over a learner's settings, with Optuna."""

from collections.abc import Callable
from typing import Any

from ehrscale.core.errors import SpecError
from ehrscale.models.search_space import Domain, Range
from ehrscale.models.spec import Learner


def search(learner: Learner, objective: Callable[[Learner], float]) -> dict[str, Any]:
    """Run the trials that a learner's `tune` asks for.

    Args:
        learner: The first trial is this learner as it stands.
        objective: Trains a variant of it and says how well that does. Higher is better.

    Returns:
        The settings of the best trial that were varied. Empty if none beat the first.

    Raises:
        SpecError: If Optuna is not installed.
    """
    try:
        import optuna
    except ImportError:
        raise SpecError(
            "model.tune needs Optuna. Install ehrscale with its 'tune' extra."
        ) from None

    assert learner.tune
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=learner.seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    best_score = objective(learner)
    best_settings = {}
    for _ in range(learner.tune.trials - 1):
        trial = study.ask()
        settings = {
            name: _suggest(trial, learner, name, domain)
            for name, domain in learner.tuning_space.items()
        }
        candidate = learner.with_settings(settings)
        score = objective(candidate)
        study.tell(trial, score)
        if score > best_score:
            best_score = score
            best_settings = {name: getattr(candidate, name) for name in settings}
    return best_settings


def _suggest(trial: Any, learner: Learner, name: str, domain: Domain) -> Any:
    if not isinstance(domain, Range):
        # Optuna takes only scalars as choices, so it chooses a position.
        return domain[trial.suggest_categorical(name, list(range(len(domain))))]
    takes_fractions = "float" in str(type(learner).model_fields[name].annotation)
    if isinstance(domain.low, int) and isinstance(domain.high, int) and not takes_fractions:
        return trial.suggest_int(name, domain.low, domain.high, log=domain.log)
    return trial.suggest_float(name, domain.low, domain.high, log=domain.log)
