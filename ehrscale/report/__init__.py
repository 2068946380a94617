"""One self-contained HTML page on a run or a study. It holds no ids and no patient's row.

Start at `page.render`. It has `run` or `study` fill a `content.Page`, and hands that to the
template `page.html`. Most other modules make the items of one section. Every count and name
that they show goes through `disclosure` or `support`, which hide what stands for few subjects.
"""
