"""`quantmesh run`: a conversation with a model in this process."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from quantmesh import local
from quantmesh.cli import terminal
from quantmesh_protos.options import ModelOptions, StoreOptions


def run(
    options: ModelOptions,
    store: StoreOptions,
    sampling: Mapping[str, Any],
    system_prompt: str | None,
    prompt: str | None,
    image_files: Sequence[Path] = (),
) -> None:
    """Chats, or answers only `prompt`, followed by any text that is piped in.

    `sampling` overrides the model's own defaults.
    """
    if prompt is not None and not sys.stdin.isatty() and (piped := sys.stdin.read()):
        prompt = f"{prompt}\n\n{piped}"
    images = [terminal.read_image(file) for file in image_files]
    model = local.load(options, store, will_chat=True)
    # These are imported only now, so that the loader's process starts sooner.
    from quantmesh.driver import Driver
    from quantmesh_gateway.text.conversation import Conversation
    from quantmesh_gateway.text.generation import GenerationRequest, plan

    with model.held:
        model.text.require("generate")
        driver = Driver(model.engine, model.text)

        def reply_to(messages: Sequence[dict[str, Any]]) -> terminal.Reply:
            request = GenerationRequest([Conversation(messages)], sampling)
            generations = plan(model.text, request)
            with _interrupt_deferred() as interrupted, contextlib.closing(driver.run([generations])) as running:
                for _, piece in running:
                    yield piece
                    if interrupted.is_set():
                        return

        terminal.converse(options.name, reply_to, system_prompt, images, prompt)


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[threading.Event]:
    """Sets an event at the first Ctrl-C, since an engine that is stopped in mid-step cannot go on. A second exits."""
    interrupted = threading.Event()

    def on_interrupt(*_: object) -> None:
        if interrupted.is_set():
            sys.exit()
        interrupted.set()

    previous_handler = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous_handler)
