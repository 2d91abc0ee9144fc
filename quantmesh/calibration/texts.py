"""The token sequences that calibration reads: the model's own writing, or windows of a user's text."""

import errno
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import cast

from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_infer.engine.factory import open_engine
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_loader import pipeline
from quantmesh_loader.entries.room import NoRoomError
from quantmesh_loader.entries.store import Store
from quantmesh_loader.progress import Report, heartbeat
from quantmesh_loader.sources.source import Source
from quantmesh_protos.documents import read_text_file
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.failures import check_output
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.sampling import SamplingParams, to_message
from quantmesh_protos.v1.inference_pb2 import TokenIds
from quantmesh_protos.v1.worker_pb2 import Group, Submit

SEQUENCES = 48
LENGTH = 256  # tokens
# This many characters are more than enough for the tokens of one sequence.
_WINDOW_CHARACTERS = 16 * LENGTH
# Left to itself, a model writes little code and never a chat, so some sequences begin with one of these.
_OPENINGS = (
    *("import ", "def ", "class ", "#include <", "function ", "package ", "# ", "<div", "SELECT ", '{"', "from ", "/*"),
    *("The", "In 19", "Abstract", "Chapter", "Die", "Le"),
)
_REQUESTS = (
    "Explain an idea from science.",
    "Write a short program, and describe it.",
    "Tell me a story.",
    "Make up a word problem, and solve it step by step.",
    "Write an email to a colleague.",
    "Give me practical advice about something.",
    "Describe an event from history.",
    "Compare two things in a table.",
    "Find a common bug in some code, and mend it.",
    "Plan a trip.",
    "Summarize a famous book.",
    "Translate a few sentences into other languages.",
)


def from_file(file: Path, encoder: PromptEncoder, length: int) -> list[list[int]]:
    """Takes sequences of `length` tokens from evenly spaced places in a text file."""
    text = read_text_file(file)
    if len(text) > SEQUENCES * _WINDOW_CHARACTERS:
        # A long text is thinned out first, so that only the parts which may be used are tokenized.
        starts = range(0, len(text), math.ceil(len(text) / SEQUENCES))
        text = "\n".join(text[start : start + _WINDOW_CHARACTERS] for start in starts)
    tokens = encoder.tokenizer.encode(text, add_special_tokens=False).ids
    window = length - len(encoder.bos)
    count = min(SEQUENCES, len(tokens) // window)
    if not count:
        raise InvalidArgumentError(f"{file} has {len(tokens)} tokens, and calibration needs at least {window}")
    stride = len(tokens) // count
    return [[*encoder.bos, *tokens[start : start + window]] for start in range(0, count * stride, stride)]


def from_model(
    source: Source, encoder: PromptEncoder, length: int, scratch: Path, report: Report, advance: Callable[[float], None]
) -> list[list[int]]:
    """Samples sequences from an 8-bit copy of the model, with fixed seeds."""
    options = ModelOptions(
        model=str(source.path),
        trust_remote_code=source.trust_remote_code,
        quantization="int8",
        quant_kwargs={"requantize": True},
        speculative_config={"method": "none"},
        limit_mm_per_prompt={"image": 0},
        kv_cache_dtype="int8",
        max_model_len=length,
        enable_prefix_caching=False,
        device="cpu",
    )
    try:
        store = Store(str(scratch / "store"))
        entry, _ = pipeline.ensure_entry(options, store, lambda *_: heartbeat(report))
    except NoRoomError as error:
        # This store lies in calibration's cache, so the advice for the user's own store would mislead.
        raise OSError(errno.ENOSPC, f"there is no room, because {error.limit.cause}") from None
    with entry:
        engine = open_engine(entry, options)
    # The engine has mapped the weights, so their files are no longer needed.
    store.prune()

    sequences = [prompt[: length // 2] for prompt in _prompts(encoder, engine.vocab_size)]
    params = to_message(SamplingParams(temperature=0.9, top_p=0.95, max_tokens=length))
    for index, prompt in enumerate(sequences):
        group = Group(prompts=[TokenIds(ids=prompt)], sampling=params)
        engine.add(index, RequestGroup(group, engine.vocab_size), Submit(seed=index))
    while engine.busy:
        for key, output in engine.step():
            sequences[cast(int, key)].append(check_output(output).token_id)
        advance(sum(map(len, sequences)) / (SEQUENCES * length))
    return sequences


def _prompts(encoder: PromptEncoder, vocab_size: int) -> list[list[int]]:
    """Lists a prompt for each sequence: the openings, then the chat requests, and random tokens for the rest."""
    prompts = [encoder.encode(opening) for opening in _OPENINGS]
    if encoder.spec.chat_template:
        chats = (Conversation([{"role": "user", "content": request}]) for request in _REQUESTS)
        prompts += [list(encoder.prompt(chat).token_ids) for chat in chats]
    rng = random.Random(0)
    return prompts + [[*encoder.bos, rng.randrange(vocab_size)] for _ in range(SEQUENCES - len(prompts))]
