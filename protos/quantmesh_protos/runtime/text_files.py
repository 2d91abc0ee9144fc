"""Reads the plain text that users supply: chat templates, and texts to calibrate or evaluate on."""

from pathlib import Path

from quantmesh_protos.errors import InvalidArgumentError


def read_text_file(path: Path) -> str:
    """Reads a UTF-8 file. The result has no byte order mark, and "\\n" for every line ending."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeError as error:
        raise _not_utf8(path, str(error)) from None
    if "\0" in text:
        raise _not_utf8(path, "it has zero bytes, as UTF-16 does")
    return text


def _not_utf8(path: Path, evidence: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{path} cannot be read: it is not UTF-8 text ({evidence}); save it as UTF-8")
