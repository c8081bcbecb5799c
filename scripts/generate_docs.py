"""Writes docs/reference/ from the code, and from the scoreboard's last run."""

from interface_pages import api_page, commands_page
from operator_pages import ROOT, models_page, operators_page

FOLDER = ROOT / "docs" / "reference"
PAGES = {
    "api.md": api_page,
    "commands.md": commands_page,
    "models.md": models_page,
    "operators.md": operators_page,
}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (FOLDER / name).write_text(page(), encoding="utf-8")
