"""Whether a study's candidates differ: their mean ranks, the tests of pairs, and the ANOVA."""

from collections.abc import Iterator
from itertools import product

from markupsafe import Markup
from matplotlib.figure import Figure

from ehrscale.report.content import Item, ReportTable, TableRow
from ehrscale.report.figures import BLUE, GREY, svg, wrapped
from ehrscale.studies.results import p_in_words
from ehrscale.studies.significance import Tests

_MAX_PAIRS = 45


def significance_items(tests: Tests) -> Iterator[Item]:
    """Show a study's statistical tests.

    Args:
        tests: Those of the study's own metric.

    Yields:
        The rank diagram, and any tables of pairs and of factors. Nothing if no test was possible.
    """
    if tests.p is None:
        return
    text = f"{tests.test} test over {tests.blocks} {tests.over}: {p_in_words(tests.p)}. "
    text += "Rank 1 is best, and a bar joins candidates that cannot be told apart at the 5% level."
    if tests.over == "folds":
        text += " The test allows for the training rows that folds share."
    yield Item("Mean ranks", text, figures=(_rank_diagram(tests),))
    if tests.correction:
        yield _pairs_item(tests)
    if tests.anova is not None:
        rows: list[TableRow] = [
            [effect, f"F({df}, {error_df}) = {f:.2f}", p_in_words(p)]
            for effect, f, df, error_df, p in tests.anova.drop_nulls().rows()
        ]
        yield Item("Repeated-measures ANOVA", table=ReportTable(["Factor", "", ""], rows))


def _pairs_item(tests: Tests) -> Item:
    rows: list[TableRow] = []
    for pair in sorted(tests.pairs, key=lambda pair: tests.pairs[pair])[:_MAX_PAIRS]:
        higher, lower = sorted(pair, key=lambda name: tests.ranks[name])
        rows.append([higher, lower, p_in_words(tests.pairs[pair])])
    text = f"Corrected for the number of pairs by the method of {tests.correction}."
    table = ReportTable(["Ranks higher", "Ranks lower", ""], rows, text_columns=(0, 1))
    return Item("Pairs", text, table)


def _rank_diagram(tests: Tests) -> Markup:
    """Draw Demšar's diagram: mean ranks on an axis, with bars that join candidates that tie."""
    ranks = list(tests.ranks.values())
    ties = _tied_ranges(tests)
    labels, line_height = wrapped(
        (f"{name} ({rank:.2f})" for name, rank in tests.ranks.items()), 40
    )
    # The bars lie just below the axis. Below them, the better half is named on the left.
    first_label_depth = 0.5 * len(ties) + 1
    left_count = (len(ranks) + 1) // 2
    left_edge = 0.9
    right_edge = len(ranks) + 0.1

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.spines[["left", "bottom"]].set_visible(False)
        axes.spines["top"].set_visible(True)
        axes.xaxis.tick_top()
        axes.set(
            yticks=[],
            xticks=range(1, len(ranks) + 1),
            xlim=(left_edge, right_edge),
            ylim=(first_label_depth + left_count - 0.5, 0),
        )
        for index, rank in enumerate(ranks):
            if index < left_count:
                depth = first_label_depth + index
                edge, alignment = left_edge, "right"
            else:
                depth = first_label_depth + len(ranks) - 1 - index
                edge, alignment = right_edge, "left"
            axes.plot([rank, rank, edge], [0, depth, depth], color=GREY, linewidth=1)
            axes.text(edge, depth, f" {labels[index]} ", ha=alignment, va="center")
        for index, (first, last) in enumerate(ties):
            depth = 0.5 * index + 0.5
            ends = [ranks[first] - 0.03, ranks[last] + 0.03]
            axes.plot(ends, [depth, depth], color=BLUE, linewidth=3.5)

    return svg(draw, height=0.5 + (line_height + 0.04) * (first_label_depth + left_count))


def _tied_ranges(tests: Tests) -> list[tuple[int, int]]:
    """Find the first and last place of each longest run of candidates in which no two differ."""
    names = list(tests.ranks)

    def are_tied(run: list[str]) -> bool:
        return not any(tests.differ(a, b) for a, b in product(run, run))

    ranges = []
    furthest = 0
    for first in range(len(names)):
        last = max(end for end in range(first, len(names)) if are_tied(names[first : end + 1]))
        if last > max(first, furthest):
            ranges.append((first, last))
            furthest = last
    return ranges
