"""Growing a full Gini tree on sparse rows, with split candidates drawn by weight at each node.

Cells are sorted by column and value once, so a node sorts no values. A large node reads the
drawn columns, and a small one its own rows, whichever has fewer cells.
"""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.hashing import splitmix64, uniform_of
from ehrscale.kernels.jit import Array, inlined, kernel
from ehrscale.kernels.trees import Forest


class SortedCells(NamedTuple):
    """Cells that are not 0, in order of column and value, and each row's places among them."""

    column_edges: Array
    row: Array
    column: Array
    value: Array
    row_edges: Array
    by_row: Array
    column_by_row: Array
    positive: Array


class Urn(NamedTuple):
    """Walker's alias table over the columns that have some weight."""

    weights: Array  # Of all columns.
    columns: Array
    chance: Array
    alias: Array


@kernel
def make_urn(weights: Array) -> Urn:
    columns = np.flatnonzero(weights > 0)
    chance, alias = weights[columns] * len(columns) / weights.sum(), columns.copy()
    small, large = list(np.flatnonzero(chance < 1)), list(np.flatnonzero(chance >= 1))
    while small and large:
        low, high = small.pop(), large[-1]
        alias[low] = columns[high]
        chance[high] -= 1 - chance[low]
        if chance[high] < 1:
            small.append(large.pop())
    return Urn(weights, columns, chance, alias)


@kernel
def draw_columns(urn: Urn, seed: np.uint64, mark: int, marks: Array, drawn: Array) -> None:
    """Fill `drawn` by weight and without replacement, and give those columns this `mark`."""
    n = 0
    for attempt in range(max(8 * len(drawn), len(urn.columns)) * (len(drawn) < len(urn.columns))):
        point = uniform_of(splitmix64(seed + np.uint64(attempt))) * len(urn.columns)
        slot = np.uint32(point)
        column = np.uint32(
            urn.columns[slot] if point - slot < urn.chance[slot] else urn.alias[slot]
        )
        drawn[n] = column
        n += marks[column] != mark
        marks[column] = mark
        if n == len(drawn):
            return
    # A few columns hold nearly all the weight. The rest race for the places that are left.
    rest = urn.columns[marks[urn.columns] != mark]
    keys = np.array([_race(urn, ~seed, column) for column in rest])
    drawn[n:] = rest[np.argpartition(keys, len(drawn) - n - 1)[: len(drawn) - n]]
    marks[drawn] = mark


@kernel
def grow_tree(
    table: SortedCells, urn: Urn, candidates: int, seed: np.uint64, importance: Array
) -> Forest:
    """One tree on a bootstrap sample. Adds its Gini importances, as shares, to `importance`."""
    n = len(table.positive)
    tally = np.zeros((n, 2), np.int32)  # How often each row is in the sample, under its class.
    for draw in range(n):
        row = int(uniform_of(splitmix64(seed + np.uint64(draw))) * n)
        tally[row, np.int64(table.positive[row])] += 1
    order = np.flatnonzero(tally.sum(axis=1))
    place = np.full(n, -1, np.int32)
    place[order] = np.arange(len(order))
    room = 2 * len(order)
    left, right, split_on = (
        np.full(room, -1, np.int32),
        np.full(room, -1, np.int32),
        np.zeros(room, np.int32),
    )
    threshold, value = np.zeros(room), np.empty((room, 2), np.float32)
    spans = np.empty((room, 4), np.int64)  # Each node's range in `order`, and its two classes.
    spans[0] = 0, len(order), tally[:, 0].sum(), tally[:, 1].sum()
    marks, gains = np.full(len(urn.weights), -1, np.int32), np.zeros(len(urn.weights))
    drawn, found = (
        np.empty(min(candidates, len(urn.columns)), np.uint32),
        np.empty(len(table.row) + 1, np.uint32),
    )
    node, nodes = 0, 1
    while node < nodes:
        low, high, all_0, all_1 = spans[node]
        value[node] = all_0 / (all_0 + all_1), all_1 / (all_0 + all_1)
        if all_0 and all_1:
            salt = splitmix64(~seed + np.uint64(node))
            draw_columns(urn, salt, node, marks, drawn)
            count = _gather(table, order, place, low, high, drawn, marks, node, found)
            gain, column, cut = _best_split(
                table, urn, found[:count], tally, all_0, all_1, salt, False
            )
            if column < 0:
                count = _gather(table, order, place, low, high, drawn[:0], marks, node, found)
                gain, column, cut = _best_split(
                    table, urn, found[:count], tally, all_0, all_1, ~salt, True
                )
            if column >= 0:
                middle, moved_0, moved_1 = _divide(
                    table, order, place, tally, low, high, column, cut
                )
                spans[nodes] = low, middle, all_0 - moved_0, all_1 - moved_1
                spans[nodes + 1] = middle, high, moved_0, moved_1
                left[node], right[node] = nodes + (cut < 0), nodes + (cut >= 0)
                split_on[node], threshold[node] = column, cut
                gains[column] += gain
                nodes += 2
        node += 1
    if gains.sum() > 0:
        importance += gains / gains.sum()
    return Forest(
        np.array([nodes]),
        left[:nodes],
        right[:nodes],
        split_on[:nodes],
        threshold[:nodes],
        value[:nodes],
    )


@inlined
def _race(urn: Urn, seed: np.uint64, column: int) -> float:
    return float(-np.log(uniform_of(splitmix64(seed + np.uint64(column)))) / urn.weights[column])


@kernel
def _gather(
    table: SortedCells,
    order: Array,
    place: Array,
    low: int,
    high: int,
    drawn: Array,
    marks: Array,
    mark: int,
    found: Array,
) -> int:
    """The node's cells in the drawn columns, or with none drawn in all, grouped and sorted."""
    edges, count, in_columns = table.column_edges, 0, 0
    for column in drawn:
        in_columns += edges[column + 1] - edges[column] + 8
    if len(drawn) and in_columns < 1.5 * (high - low) * len(table.row) / len(place):
        for column in drawn:
            for cell in range(edges[column], edges[column + 1]):
                found[np.uint64(count)] = cell
                count += int(np.uint32(place[table.row[np.uint64(cell)]] - low) < high - low)
        return count
    for row in order[low:high]:
        for at in range(table.row_edges[row], table.row_edges[row + 1]):
            found[np.uint64(count)] = table.by_row[np.uint64(at)]
            count += marks[table.column_by_row[np.uint64(at)]] == mark or not len(drawn)
    found[:count].sort()
    return count


@kernel
def _best_split(
    table: SortedCells,
    urn: Urn,
    cells: Array,
    tally: Array,
    all_0: int,
    all_1: int,
    salt: np.uint64,
    is_race: bool,
) -> tuple[float, int, float]:
    """The fall in impurity, the column and the cut. In a race, the first to be drawn wins."""
    best, best_column, best_cut, best_key = -1.0, -1, 0.0, np.inf
    whole, first = (all_0 * all_0 + all_1 * all_1) / (all_0 + all_1), 0
    while first < len(cells):
        column, stop, zero_0, zero_1 = table.column[cells[first]], first, all_0, all_1
        while stop < len(cells) and table.column[cells[stop]] == column:
            zero_0 -= tally[table.row[cells[stop]], 0]
            zero_1 -= tally[table.row[cells[stop]], 1]
            stop += 1
        gain, cut, below, left_0, left_1 = -1.0, 0.0, -np.inf, 0, 0
        has_zeros = zero_0 + zero_1 > 0
        while first < stop or has_zeros:
            if has_zeros and (first == stop or table.value[cells[first]] > 0):
                here, add_0, add_1, has_zeros = 0.0, zero_0, zero_1, False
            else:
                row = table.row[cells[first]]
                here, add_0, add_1 = float(table.value[cells[first]]), tally[row, 0], tally[row, 1]
                first += 1
            if left_0 + left_1 and here > below:
                right_0, right_1 = all_0 - left_0, all_1 - left_1
                purity = (left_0 * left_0 + left_1 * left_1) / (left_0 + left_1)
                purity += (right_0 * right_0 + right_1 * right_1) / (right_0 + right_1)
                if purity - whole > gain:
                    gain, cut = max(purity - whole, 0.0), (below + here) / 2
            below, left_0, left_1 = here, left_0 + add_0, left_1 + add_1
        if gain >= 0 and urn.weights[column] > 0 and (is_race or gain >= best):
            # Small nodes tie often, and the lowest column must not always win.
            key = _race(urn, salt, column) * (1 if is_race else urn.weights[column])
            if key < best_key or (not is_race and gain > best):
                best, best_column, best_cut, best_key = gain, int(column), cut, key
    return best, best_column, best_cut


@kernel
def _divide(
    table: SortedCells,
    order: Array,
    place: Array,
    tally: Array,
    low: int,
    high: int,
    column: int,
    cut: float,
) -> tuple[int, int, int]:
    """Move the rows that part from the zeros to the end. Returns their start and classes."""
    moved_0 = moved_1 = 0
    for cell in range(table.column_edges[column], table.column_edges[column + 1]):
        row = table.row[cell]
        if low <= place[row] < high and (table.value[cell] > cut) == (cut >= 0):
            high -= 1
            other = order[high]
            order[place[row]], order[high] = other, row
            place[other], place[row] = place[row], high
            moved_0, moved_1 = moved_0 + tally[row, 0], moved_1 + tally[row, 1]
    return high, moved_0, moved_1
