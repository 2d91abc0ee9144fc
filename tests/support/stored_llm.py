"""Opens an `LLM` without the loader's child process, for tests that are about the engine."""

from quantmesh import LLM
from tests.support import loading


def stored_llm(model, **options):
    """Converts the model in this process first, so that `LLM` finds it in the store."""
    with loading.entry(model, **options):
        return LLM(model, **options)
