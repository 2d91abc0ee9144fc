"""The page's files, by the path that serves each. They hold no data, so they need no API key."""

from pathlib import Path

_FOLDER = Path(__file__).parent

PAGE_FILES = {
    "/": _FOLDER / "index.html",
    **{f"/page/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in (".css", ".js")},
}
