"""Prose, code and chat from Python's own manual and library, in two sets that share no passage."""

import argparse
import bisect
import collections
import difflib
import fractions
import inspect
import json
import pathlib
import shutil
import statistics
import tempfile
import textwrap
from collections.abc import Sequence
from pydoc_data.topics import topics
from types import ModuleType


def _chat(modules: Sequence[ModuleType]) -> str:
    """In SmolLM2's template."""
    members = ((module, *member) for module in modules for member in inspect.getmembers(module, inspect.isfunction))
    return "".join(
        f"<|im_start|>user\nWhat does `{module.__name__}.{name}` do?<|im_end|>\n"
        f"<|im_start|>assistant\n{inspect.getdoc(member)}<|im_end|>\n"
        for module, name, member in members
        if not name.startswith("_") and member.__doc__
    )


def _texts(subjects: str, programs: Sequence[ModuleType], described: Sequence[ModuleType], size: int) -> dict[str, str]:
    prose = "\n".join(
        " ".join(paragraph.split()) for subject in subjects.split() for paragraph in topics[subject].split("\n\n")
    )
    sources = [inspect.getsource(module) for module in programs]
    code = "".join(source[len(source) // 2 :][: size // len(programs)] for source in sources)
    return {"prose": prose[:size], "code": code, "chat": _chat(described)[:size]}


HELD_OUT = _texts("execmodel", [fractions, argparse], [shutil, tempfile], 4000)
# For llama.cpp's importance matrix. It is of the held-out texts' kind, which quantmesh's own calibration is not.
TRAINING = _texts(
    "import objects function", [pathlib, collections, json, bisect], [statistics, difflib, textwrap], 16000
)
