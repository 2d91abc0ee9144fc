"""A model's tokenizer, without the model."""

import os

from tokenizers import Tokenizer

from quantmesh_loader.readers.text import find_text
from quantmesh_protos.errors import QuantmeshError


def load_tokenizer(model: str | os.PathLike[str]) -> Tokenizer:
    """From a .gguf file, which need hold no weights, or from a folder or a Hub id."""
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(find_text(os.fspath(model)).tokenizer_json)
    except OSError as error:
        raise QuantmeshError(f"{error.filename or model}: {error.strerror}") from None
    return tokenizer
