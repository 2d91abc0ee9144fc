"""Prompts for filling in the middle of a text, in the tokens that code models have for that."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from quantmesh_protos.errors import invalid

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# Each row has the tokens before the prefix, before the suffix, and before the middle.
_PREFIX_FIRST = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    (f"<{_BAR}fim{_SPACE}begin{_BAR}>", f"<{_BAR}fim{_SPACE}hole{_BAR}>", f"<{_BAR}fim{_SPACE}end{_BAR}>"),
    (f"{_SPACE}<PRE>", f"{_SPACE}<SUF>", f"{_SPACE}<MID>"),
    ("<PRE>", "<SUF>", "<MID>"),
)
# Each row has the tokens before the suffix, before the prefix, and before the middle.
_SUFFIX_FIRST = (("[SUFFIX]", "[PREFIX]", ""), ("<[fim-suffix]>", "<[fim-prefix]>", "<[fim-middle]>"))
_REPOSITORY_TOKENS = ("<|repo_name|>", "<reponame>", "<repo_name>")
_FILE_TOKENS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_END_TOKENS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", f"{_SPACE}<EOT>", "<EOT>")

TOKENS = {
    token
    for row in (*_PREFIX_FIRST, *_SUFFIX_FIRST, _REPOSITORY_TOKENS, _FILE_TOKENS, _END_TOKENS)
    for token in row
    if token
}


@dataclass(frozen=True)
class Infill:
    """A gap in a text. Any of the `TOKENS` ends what is written in it.

    Attributes:
        files: The names and texts of other files, which the model gets as context.
        field: The request's field that errors name.
    """

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] | None = None
    field: str = "suffix"

    def render(self, tokens: Collection[str], mark: Callable[[str], str]) -> str:
        """Writes the prompt in the vocabulary's added `tokens`. `mark` keeps the request's text from becoming those."""
        prefix = mark(self.prefix)
        suffix = mark(self.suffix)
        for rows, first, second in ((_PREFIX_FIRST, prefix, suffix), (_SUFFIX_FIRST, suffix, prefix)):
            for row in rows:
                if all(token in tokens for token in row if token):
                    return f"{self._other_files(tokens, mark)}{row[0]}{first}{row[1]}{second}{row[2]}"
        raise invalid(self.field, "it is not supported by this model, which has no tokens for filling in the middle")

    def _other_files(self, tokens: Collection[str], mark: Callable[[str], str]) -> str:
        """Lays out the other files as llama-server does, with its names for the project and for this file."""
        if self.files is None:
            return ""
        repository_token = next((token for token in _REPOSITORY_TOKENS if token in tokens), "")
        file_token = next((token for token in _FILE_TOKENS if token in tokens), "")
        parts = [f"{repository_token}myproject\n"] if repository_token else []
        for name, text in self.files:
            parts.append(f"{file_token}{mark(name)}\n" if file_token else "\n\n--- snippet ---\n\n")
            parts.append(mark(text))
        if file_token:
            parts.append(f"{file_token}filename\n")
        return "".join(parts)


def has_tokens(tokens: Collection[str]) -> bool:
    """Tells whether a vocabulary's added tokens are enough to write a gap."""
    return any(all(token in tokens for token in row if token) for row in (*_PREFIX_FIRST, *_SUFFIX_FIRST))


def before_suffix(prompts: Sequence[object], suffix: str) -> list[Infill]:
    """Makes a gap between each prompt and the suffix of a completion request."""
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(texts) < len(prompts):
        raise invalid("suffix", "it needs the prompt as text")
    return [Infill(text, suffix) for text in texts]
