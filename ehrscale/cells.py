"""What a feature family computes, in the form in which it is stored."""

from dataclasses import dataclass

import pyarrow as pa

from ehrscale.kernels.jit import Array


@dataclass(frozen=True)
class Cells:
    """Entries for whole prediction rows, in their order. Each has one value per measure."""

    row: Array  # int32 positions in the partition's cohort.
    code: Array  # int32 positions in `codes`.
    window: Array  # int32 positions in `windows`.
    values: Array  # float32, measures by entries. NaN is the column's empty value.
    codes: pa.Array
    windows: pa.Array
