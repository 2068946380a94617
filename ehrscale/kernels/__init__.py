"""Serial numba loops over plain arrays. They know nothing of Arrow, Dask or files.

A few conventions hold throughout:

- Runs of unequal length lie end to end, with `edges`: run i is `values[edges[i]:edges[i + 1]]`.
- Times are int64 microseconds.
- An index is cast to an unsigned type in a hot loop, which spares numba's test for a negative one.
- `out[n] = item` followed by `n += condition` appends with no branch to mispredict. Such an `out`
  has one spare place.
- A kernel that takes `enough` makes one batch. It stops after the row that brings the batch to
  that size, and returns where to go on.

Stored versions hold fingerprints of these loops' values, so the order of arithmetic must stay.
"""
