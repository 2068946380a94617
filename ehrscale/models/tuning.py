"""A search over a learner's settings, with Optuna."""

from collections.abc import Callable
from typing import Any

from ehrscale.core.errors import SpecError
from ehrscale.models.spec import Learner, Range


def search(spec: Learner, merit: Callable[[Learner], float]) -> dict[str, Any]:
    """The best settings found. The first trial keeps those that the learner has."""
    try:
        import optuna
    except ImportError:
        raise SpecError(
            "model.tune needs Optuna. Install ehrscale with its 'tune' extra."
        ) from None

    def suggest(trial: Any, name: str, values: Range | tuple[Any, ...]) -> Any:
        if not isinstance(values, Range):
            return values[trial.suggest_categorical(name, list(range(len(values))))]
        if isinstance(values.low, int) and isinstance(values.high, int) and spec.counts(name):
            return trial.suggest_int(name, values.low, values.high, log=values.log)
        return trial.suggest_float(name, values.low, values.high, log=values.log)

    assert spec.tune
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(seed=spec.seed)
    )
    best: tuple[float, dict[str, Any]] = merit(spec), {}
    for _ in range(spec.tune.trials - 1):
        trial = study.ask()
        drawn = {name: suggest(trial, name, values) for name, values in spec.space.items()}
        changed = spec.changed(drawn)
        study.tell(trial, value := merit(changed))
        if value > best[0]:
            best = value, {name: getattr(changed, name) for name in drawn}
    return best[1]
