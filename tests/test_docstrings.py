"""How the manual writes a docstring as Markdown."""

import pytest

from ehrscale.manual.docstrings import as_markdown


@pytest.mark.parametrize(
    ("docstring", "blocks"),
    [
        ("One\nline.\n\n- a\n- b", ["One line.", "- a\n- b"]),
        ("Code:\n\n    a\n    b", ["Code:", "    a\n    b"]),
        ("Example:\n    ```python\n    a\n    ```", ["**Example**", "```py\na\n```"]),
    ],
)
def test_lists_and_code_keep_their_lines(docstring, blocks):
    assert as_markdown(docstring, {}) == blocks
