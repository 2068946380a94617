"""The weighted mean of several learners' predictions."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.sparse import csr_matrix

from ehrscale.core.schema import LabelType
from ehrscale.kernels.jit import Array
from ehrscale.models.learners.neural.spec import Neural
from ehrscale.models.spec import AnyLearner, Learner, Positive, Predictor, learner_of

_OF_THE_WHOLE = ("max_columns", "threshold", "calibrate", "tune")


class Ensemble(Learner):
    """The weighted mean of several learners' predictions, all from the same columns and rows."""

    kind: Literal["ensemble"] = "ensemble"
    members: Annotated[tuple[AnyLearner, ...], Field(min_length=2)]
    """Any but the networks, `svm` and another ensemble. They take no `max_columns`, `threshold`,
    `calibrate` or `tune`, which belong to the whole."""
    weights: tuple[Positive, ...] | None = None
    """One for each member. By default they are equal."""

    suffix = "npz"

    @model_validator(mode="after")
    def _check_members(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.members):
            raise ValueError(f"give one weight for each of the {len(self.members)} members.")
        for member in self.members:
            # A network chooses columns of its own, and an SVM's scores are no risks.
            if isinstance(member, Neural | Ensemble) or member.kind == "svm":
                raise ValueError(f"'{member.kind}' cannot be a member. Remove it.")
            for key in (key for key in _OF_THE_WHOLE if key in member.model_fields_set):
                raise ValueError(f"`{key}` belongs to the whole ensemble, and not to a member.")
        return self

    @property
    def seeded(self) -> list[Learner]:
        """Members of one kind draw differently."""
        kinds = [member.kind for member in self.members]
        return [
            own.model_copy(update={"seed": own.seed + self.seed * len(kinds) + earlier})
            for place, own in enumerate(self.members)
            for earlier in [kinds[:place].count(own.kind)]
        ]

    @property
    def stops_early(self) -> bool:
        return any(member.stops_early for member in self.members)

    def check_labels(self, label_type: LabelType) -> None:
        super().check_labels(label_type)
        for member in self.members:
            member.check_labels(label_type)

    def pack(self, contents: Sequence[bytes]) -> bytes:
        arrays: dict[str, Any] = {
            str(i): np.frombuffer(c, np.uint8) for i, c in enumerate(contents)
        }
        kinds, file = [member.kind for member in self.members], io.BytesIO()
        np.savez(file, kinds=kinds, weights=self.weights or [1] * len(kinds), **arrays)
        return file.getvalue()

    @classmethod
    def load(cls, content: bytes, threads: int) -> Predictor:
        arrays = np.load(io.BytesIO(content), allow_pickle=False)
        members = [
            learner_of(kind).load(arrays[str(number)].tobytes(), threads)
            for number, kind in enumerate(arrays["kinds"].tolist())
        ]
        return _Mean(members, arrays["weights"])


@dataclass(frozen=True)
class _Mean(Predictor):
    members: list[Predictor]
    shares: Array

    def scores(self, values: csr_matrix) -> Array:
        each = [member.scores(values) for member in self.members]
        return np.asarray(np.average(each, axis=0, weights=self.shares), np.float32)
