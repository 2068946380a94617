"""`python -m ehrscale.manual [FOLDER]` rewrites the generated pages of the manual."""

import argparse
from pathlib import Path

from ehrscale.manual.api import api_page
from ehrscale.manual.options import options_page

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m ehrscale.manual")
    parser.add_argument("folder", nargs="?", type=Path, default="docs", help="default: docs")
    folder = parser.parse_args().folder
    if not folder.is_dir():
        parser.error(f"there is no folder {folder}. Run this in the repository's root.")
    for name, text in {"api.md": api_page(), "options.md": options_page()}.items():
        (folder / name).write_text(text, encoding="utf-8")
        print(f"Wrote {folder / name}")
