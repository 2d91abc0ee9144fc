"""The terminal's side of a conversation, which `quantmesh run` and `quantmesh chat` share."""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from quantmesh_gateway.text.content import Content, ImagePart, TextPart
from quantmesh_protos import image_files, limits
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.runtime.cache_folder import cache_folder
from quantmesh_protos.v1.inference_pb2 import Completion

# Closing a reply ends its request.
Reply = Generator[Completion, None, None]
Replier = Callable[[Sequence[dict[str, Any]]], Reply]

_HISTORY_LINES = 1000


def converse(
    name: str,
    reply_to: Replier,
    system_prompt: str | None,
    images: Sequence[ImagePart],
    only_message: str | None = None,
) -> None:
    """Chats until the input ends, or answers `only_message`. The `images` go with the first message."""
    opening: list[dict[str, Any]] = [{"role": "system", "content": system_prompt}] if system_prompt else []
    if only_message is not None:
        _show(reply_to([*opening, _from_user(images, only_message)]))
        return
    _note(f"Chatting with {name}. /image FILE adds a picture, /clear starts again, and /exit or Ctrl-D ends.")
    messages = opening
    attached = list(images)
    for line in _lines():
        command, _, argument = line.partition(" ")
        try:
            if line == "/clear":
                messages = opening
                attached = []
            elif command == "/image":
                attached.append(read_image(_typed_path(argument.strip())))
                _note("The picture goes with your next message.")
            else:
                with_question = [*messages, _from_user(attached, line)]
                attached = []
                answer = _show(reply_to(with_question))
                messages = [*with_question, {"role": "assistant", "content": answer}]
        except InvalidArgumentError as error:
            if not sys.stdin.isatty():
                raise
            _note(f"error: {error}")


def read_image(path: Path) -> ImagePart:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(limits.BODY_BYTES + 1)
        if len(content) > limits.BODY_BYTES:
            raise InvalidArgumentError(f"the file has more than {limits.BODY_BYTES:,} bytes; scale it down")
        image_files.read_size(content)
    except (OSError, ValueError, InvalidArgumentError) as error:
        raise InvalidArgumentError(f"{path}: {getattr(error, 'strerror', error)}") from None
    return ImagePart(content)


def _typed_path(typed: str) -> Path:
    """A terminal quotes the name of a file that is dropped on it."""
    if not os.path.exists(os.path.expanduser(typed)):
        with contextlib.suppress(ValueError):
            [typed] = shlex.split(typed)
    return Path(typed)


def _from_user(images: Sequence[ImagePart], text: str) -> dict[str, Any]:
    return {"role": "user", "content": Content.of([*images, TextPart(text.encode(errors="replace").decode())])}


def _lines() -> Iterator[str]:
    """Yields the user's lines that are not empty, until the input ends."""
    is_terminal = sys.stdin.isatty()
    editing = _line_editing() if is_terminal else contextlib.nullcontext()
    with editing, contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " if is_terminal else "").strip()) != "/exit":
            if line:
                yield line


@contextlib.contextmanager
def _line_editing() -> Iterator[None]:
    """Gives `input` its editing keys, and the lines of earlier chats."""
    try:
        import readline
    except ImportError:
        # Python can be built without readline.
        yield
        return
    file = cache_folder() / "history"
    with contextlib.suppress(OSError):
        readline.read_history_file(file)
    readline.set_history_length(_HISTORY_LINES)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # readline creates the file so that only this user can read it.
            readline.write_history_file(file)


def _show(reply: Reply) -> str:
    """Prints a reply as it comes, and then its rate. Returns its text."""
    began = time.monotonic()
    times = []
    pieces = []
    with contextlib.closing(reply), contextlib.suppress(KeyboardInterrupt):
        for piece in reply:
            times.append(time.monotonic())
            pieces.append(piece)
            print(piece.reasoning_content, end="", file=sys.stderr, flush=True)
            print(piece.text, end="", flush=True)
    print(flush=True)
    if pieces:
        first_seconds = times[0] - began
        first_tokens, *later_tokens = (len(piece.token_ids) for piece in pieces)
        rate = sum(later_tokens) / (times[-1] - times[0]) if later_tokens else first_tokens / first_seconds
        tokens = first_tokens + sum(later_tokens)
        _note(f"[{tokens} tokens, {rate:.1f} tokens/s, the first after {first_seconds:.2f} s]")
    return "".join(piece.text for piece in pieces)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
