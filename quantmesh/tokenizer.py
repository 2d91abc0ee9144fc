"""A model's tokenizer, without the model."""

import os

from tokenizers import Tokenizer

from quantmesh_loader.readers.text import find_text
from quantmesh_protos.errors import QuantmeshError


def load_tokenizer(model: str | os.PathLike[str]) -> Tokenizer:
    """Loads the tokenizer of a folder, a Hub id or a .gguf file. The file need not hold any weights."""
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(find_text(os.fspath(model)).tokenizer_json)
    except OSError as error:
        raise QuantmeshError(f"{error.filename or model}: {error.strerror}") from None
    return tokenizer
