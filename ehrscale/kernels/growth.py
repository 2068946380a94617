"""Growing a full Gini tree on sparse rows, with split candidates drawn by weight at each node.

Cells are sorted by column and value once, so a node sorts no values. A large node reads the
drawn columns, and a small one its own rows, whichever has fewer cells.

The sampled rows are kept in `order`, where each node owns a range from `low` to `high`, and
`position` is its inverse. A name that ends in 0 or 1 counts rows of that class.
"""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.hashing import splitmix64, uniform_of
from ehrscale.kernels.jit import Array, inlined, kernel
from ehrscale.kernels.trees import Forest


class SortedCells(NamedTuple):
    """The training cells that are not 0, sorted by column and value, with an index by row.

    Attributes:
        column_edges: Those of each column's cells.
        row: Each cell's row.
        column: Its column.
        value: Its value.
        row_edges: Those of each row's run of `by_row`.
        by_row: The positions of the cells, row by row.
        column_by_row: The column of each of `by_row`, which spares a random read.
        positive: Each row's label.
    """

    column_edges: Array
    row: Array
    column: Array
    value: Array
    row_edges: Array
    by_row: Array
    column_by_row: Array
    positive: Array


class AliasTable(NamedTuple):
    """Walker's table, which draws a column by its weight in constant time.

    Attributes:
        weights: Those of all columns.
        columns: The columns that have some weight, one in each slot.
        chance: That a slot gives its own column.
        alias: The column that it gives otherwise.
    """

    weights: Array
    columns: Array
    chance: Array
    alias: Array


@kernel
def make_urn(weights: Array) -> AliasTable:
    """Prepare to draw columns by weight.

    Args:
        weights: A float64 for each column. A column with 0 is never drawn.

    Returns:
        The table for `draw_columns` and `grow_tree`.
    """
    columns = np.flatnonzero(weights > 0)
    chance = weights[columns] * len(columns) / weights.sum()
    alias = columns.copy()
    small, large = list(np.flatnonzero(chance < 1)), list(np.flatnonzero(chance >= 1))
    while small and large:
        low, high = small.pop(), large[-1]
        alias[low] = columns[high]
        chance[high] -= 1 - chance[low]
        if chance[high] < 1:
            small.append(large.pop())
    return AliasTable(weights, columns, chance, alias)


@kernel
def draw_columns(
    sampler: AliasTable, seed: np.uint64, mark: int, marks: Array, drawn: Array
) -> None:
    """Draw columns by weight, without replacement.

    Args:
        sampler: The weights.
        seed: Decides the draw.
        mark: A number that `marks` does not yet hold.
        marks: By column. Those that are drawn get `mark`, so it never needs clearing.
        drawn: Filled with the columns. Its length says how many.
    """
    slots = len(sampler.columns)
    attempts = max(8 * len(drawn), slots) if len(drawn) < slots else 0
    n = 0
    for attempt in range(attempts):
        point = uniform_of(splitmix64(seed + np.uint64(attempt))) * slots
        slot = np.uint32(point)
        column = np.uint32(
            sampler.columns[slot] if point - slot < sampler.chance[slot] else sampler.alias[slot]
        )
        drawn[n] = column
        n += marks[column] != mark
        marks[column] = mark
        if n == len(drawn):
            return
    # A few columns hold nearly all the weight, and keep coming up. The places that are left go
    # to the first of the others to arrive.
    rest = sampler.columns[marks[sampler.columns] != mark]
    arrivals = np.array([_arrival(sampler, ~seed, column) for column in rest])
    drawn[n:] = rest[np.argpartition(arrivals, len(drawn) - n - 1)[: len(drawn) - n]]
    marks[drawn] = mark


@kernel
def grow_tree(
    table: SortedCells, sampler: AliasTable, candidates: int, seed: np.uint64, importance: Array
) -> Forest:
    """Grow one tree on a bootstrap sample, until every leaf is pure or cannot be split.

    Args:
        table: The training rows.
        sampler: The columns' weights.
        candidates: How many columns are drawn at each node.
        seed: Decides the sample and the draws.
        importance: By column. The tree's Gini importances are added to it, as shares of 1.

    Returns:
        A forest of that one tree. Its values are the shares of the two classes.
    """
    n = len(table.positive)
    tally = np.zeros((n, 2), np.int32)  # How often each row is in the sample, under its class.
    for draw in range(n):
        row = int(uniform_of(splitmix64(seed + np.uint64(draw))) * n)
        tally[row, np.int64(table.positive[row])] += 1
    order = np.flatnonzero(tally.sum(axis=1))
    position = np.full(n, -1, np.int32)
    position[order] = np.arange(len(order))

    capacity = 2 * len(order)
    left = np.full(capacity, -1, np.int32)
    right = np.full(capacity, -1, np.int32)
    split_on = np.zeros(capacity, np.int32)
    threshold = np.zeros(capacity)
    value = np.empty((capacity, 2), np.float32)
    spans = np.empty((capacity, 4), np.int64)  # Each node's range in `order`, and its two classes.
    spans[0] = 0, len(order), tally[:, 0].sum(), tally[:, 1].sum()

    marks = np.full(len(sampler.weights), -1, np.int32)
    gains = np.zeros(len(sampler.weights))
    drawn = np.empty(min(candidates, len(sampler.columns)), np.uint32)
    cells = np.empty(len(table.row) + 1, np.uint32)
    node, nodes = 0, 1
    while node < nodes:
        low, high, all_0, all_1 = spans[node]
        value[node] = all_0 / (all_0 + all_1), all_1 / (all_0 + all_1)
        if all_0 and all_1:
            salt = splitmix64(~seed + np.uint64(node))
            draw_columns(sampler, salt, node, marks, drawn)
            count = _gather(table, order, position, low, high, drawn, marks, node, cells)
            gain, column, cut = _best_split(
                table, sampler, cells[:count], tally, all_0, all_1, salt, False
            )
            if column < 0:
                # Every drawn column is constant here, so draw one among those that vary.
                count = _gather(table, order, position, low, high, drawn[:0], marks, node, cells)
                gain, column, cut = _best_split(
                    table, sampler, cells[:count], tally, all_0, all_1, ~salt, True
                )
            if column >= 0:
                middle, moved_0, moved_1 = _divide(
                    table, cells[:count], order, position, tally, high, column, cut
                )
                spans[nodes] = low, middle, all_0 - moved_0, all_1 - moved_1
                spans[nodes + 1] = middle, high, moved_0, moved_1
                # The first child holds the zeros, which lie to the right of a negative cut.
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
def _arrival(sampler: AliasTable, seed: np.uint64, column: int) -> float:
    """An exponential time at the rate of a column's weight. Their order is a weighted draw."""
    uniform = uniform_of(splitmix64(seed + np.uint64(column)))
    return float(-np.log(uniform) / sampler.weights[column])


@kernel
def _gather(
    table: SortedCells,
    order: Array,
    position: Array,
    low: int,
    high: int,
    drawn: Array,
    marks: Array,
    mark: int,
    cells: Array,
) -> int:
    """Put a node's cells of the drawn columns into `cells`, and return how many there are.

    With no column drawn it takes all. Each column's cells lie together, in order of value.
    """
    edges = table.column_edges
    count = cost_by_column = 0
    for column in drawn:
        cost_by_column += edges[column + 1] - edges[column] + 8
    cost_by_row = 1.5 * (high - low) * len(table.row) / len(position)
    if len(drawn) and cost_by_column < cost_by_row:
        for column in drawn:
            for cell in range(edges[column], edges[column + 1]):
                cells[np.uint64(count)] = cell
                # One unsigned comparison tests both ends of the node's range.
                count += int(np.uint32(position[table.row[np.uint64(cell)]] - low) < high - low)
        return count
    for row in order[low:high]:
        for i in range(table.row_edges[row], table.row_edges[row + 1]):
            cells[np.uint64(count)] = table.by_row[np.uint64(i)]
            count += marks[table.column_by_row[np.uint64(i)]] == mark or not len(drawn)
    cells[:count].sort()
    return count


@kernel
def _best_split(
    table: SortedCells,
    sampler: AliasTable,
    cells: Array,
    tally: Array,
    all_0: int,
    all_1: int,
    salt: np.uint64,
    by_weight: bool,
) -> tuple[float, int, float]:
    """The fall in impurity, the column (or -1) and the cut of the best split of some cells.

    If `by_weight`, the column is drawn among those that can be split, whatever its gain.
    """
    best_gain, best_column, best_cut, best_key = -1.0, -1, 0.0, np.inf
    node_purity = (all_0 * all_0 + all_1 * all_1) / (all_0 + all_1)
    first = 0
    while first < len(cells):
        column = table.column[cells[first]]
        stop = first
        zero_0, zero_1 = all_0, all_1  # The rows that have no cell in this column.
        while stop < len(cells) and table.column[cells[stop]] == column:
            zero_0 -= tally[table.row[cells[stop]], 0]
            zero_1 -= tally[table.row[cells[stop]], 1]
            stop += 1
        gain, cut = -1.0, 0.0
        previous = -np.inf
        left_0 = left_1 = 0
        # Go up through the values. The zeros come in all at once, after the negative ones.
        has_zeros = zero_0 + zero_1 > 0
        while first < stop or has_zeros:
            if has_zeros and (first == stop or table.value[cells[first]] > 0):
                value, add_0, add_1 = 0.0, zero_0, zero_1
                has_zeros = False
            else:
                row = table.row[cells[first]]
                value, add_0, add_1 = float(table.value[cells[first]]), tally[row, 0], tally[row, 1]
                first += 1
            if left_0 + left_1 and value > previous:
                right_0, right_1 = all_0 - left_0, all_1 - left_1
                purity = (left_0 * left_0 + left_1 * left_1) / (left_0 + left_1)
                purity += (right_0 * right_0 + right_1 * right_1) / (right_0 + right_1)
                if purity - node_purity > gain:
                    gain, cut = max(purity - node_purity, 0.0), (previous + value) / 2
            previous = value
            left_0, left_1 = left_0 + add_0, left_1 + add_1
        if gain >= 0 and sampler.weights[column] > 0 and (by_weight or gain >= best_gain):
            # Small nodes tie often, and the lowest column must not always win. For such a tie the
            # weight is cancelled, so that each column has the same chance.
            key = _arrival(sampler, salt, column) * (1 if by_weight else sampler.weights[column])
            if key < best_key or (not by_weight and gain > best_gain):
                best_gain, best_column, best_cut, best_key = gain, int(column), cut, key
    return best_gain, best_column, best_cut


@kernel
def _divide(
    table: SortedCells,
    cells: Array,
    order: Array,
    position: Array,
    tally: Array,
    high: int,
    column: int,
    cut: float,
) -> tuple[int, int, int]:
    """Move the rows across the cut from 0 to the node's end. Return their start and classes."""
    moved_0 = moved_1 = 0
    start, stop = table.column_edges[column], table.column_edges[column + 1]
    for cell in cells:
        if start <= cell < stop and (table.value[cell] > cut) == (cut >= 0):
            row = table.row[cell]
            high -= 1
            other = order[high]
            order[position[row]], order[high] = other, row
            position[other], position[row] = position[row], high
            moved_0, moved_1 = moved_0 + tally[row, 0], moved_1 + tally[row, 1]
    return high, moved_0, moved_1
