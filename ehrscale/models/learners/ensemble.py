"""The weighted mean of several learners' predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.sparse import csr_matrix

from ehrscale.core.terms import LabelType
from ehrscale.kernels.jit import Array
from ehrscale.models.archive import pack_arrays, unpack_arrays
from ehrscale.models.predictor import Predictor
from ehrscale.models.spec import AnyLearner, Learner, Positive, learner_of
from ehrscale.models.training import Trained, Trainer
from ehrscale.store.parts import Parts
from ehrscale.store.records import Part

_OPTIONS_OF_THE_WHOLE = ("max_columns", "threshold", "calibrate", "tune")


class Ensemble(Learner):
    """The weighted mean of several learners' predictions, all from the same columns and rows."""

    kind: Literal["ensemble"] = "ensemble"
    members: Annotated[tuple[AnyLearner, ...], Field(min_length=2)]
    """Two or more models to average, of any kind but `svm`, `autoencoder`, `network` and
    `ensemble`. Set `max_columns`, `threshold`, `calibrate` and `tune` on the ensemble, and not on a
    member."""
    weights: tuple[Positive, ...] | None = None
    """How much each member counts in the mean, in the order of `members`. Only their ratios matter.
    By default they are equal."""

    suffix = "npz"
    can_join_ensemble = False

    @model_validator(mode="after")
    def _check_members(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.members):
            raise ValueError(f"give one weight for each of the {len(self.members)} members.")
        for member in self.members:
            if not member.can_join_ensemble:
                raise ValueError(f"'{member.kind}' cannot be a member. Remove it.")
            for key in _OPTIONS_OF_THE_WHOLE:
                if key in member.model_fields_set:
                    raise ValueError(f"`{key}` belongs to the whole ensemble, and not to a member.")
        return self

    @property
    def seeded_members(self) -> list[Learner]:
        """The members, with seeds that follow the ensemble's and differ within each kind."""
        kinds = [member.kind for member in self.members]
        seeded = []
        for position, member in enumerate(self.members):
            earlier_of_its_kind = kinds[:position].count(member.kind)
            seed = member.seed + self.seed * len(kinds) + earlier_of_its_kind
            seeded.append(member.model_copy(update={"seed": seed}))
        return seeded

    @property
    def stops_early(self) -> bool:
        return any(member.stops_early for member in self.members)

    @property
    def runs_users_code(self) -> bool:
        return any(member.runs_users_code for member in self.members)

    def check_labels(self, label_type: LabelType) -> None:
        super().check_labels(label_type)
        for member in self.members:
            member.check_labels(label_type)

    def train(self, trainer: Trainer) -> Part:
        models = [member.train(trainer) for member in self.seeded_members]
        return trainer.call(partial(self._save_together, trainer.parts, models))

    @classmethod
    def load(cls, content: bytes, threads: int) -> Predictor:
        arrays = unpack_arrays(content)
        members = [
            learner_of(kind).load(arrays[str(position)].tobytes(), threads)
            for position, kind in enumerate(arrays["kinds"].tolist())
        ]
        return _WeightedMean(members, arrays["weights"])

    @classmethod
    def loading_classes(cls, settings: Mapping[str, Any]) -> list[type[Learner]]:
        return [cls, *(learner_of(member["kind"]) for member in settings["members"])]

    def _save_together(self, parts: Parts, models: Sequence[Part]) -> Part:
        """One archive, which holds each member's file under the member's position."""
        arrays: dict[str, Any] = {
            "kinds": [member.kind for member in self.members],
            "weights": self.weights or [1] * len(self.members),
        }
        for position, model in enumerate(models):
            arrays[str(position)] = np.frombuffer(bytes(parts.open(model).read()), np.uint8)
        return self.save(parts, Trained(pack_arrays(arrays)))


@dataclass(frozen=True)
class _WeightedMean(Predictor):
    members: list[Predictor]
    member_weights: Array

    def scores(self, values: csr_matrix) -> Array:
        scores = [member.scores(values) for member in self.members]
        return np.asarray(np.average(scores, axis=0, weights=self.member_weights), np.float32)
