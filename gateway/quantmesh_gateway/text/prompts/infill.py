"""Prompts for filling in the middle of a text, in the tokens that code models have for that."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from quantmesh_protos.errors import invalid

_BAR, _SPACE = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
# The tokens before the prefix, before the suffix, and before the middle.
_PREFIX_FIRST = (
    *(
        tuple(form.format(part) for part in ("prefix", "suffix", "middle"))
        for form in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>", "<|code_{}|>")
    ),
    tuple(f"<{_BAR}fim{_SPACE}{part}{_BAR}>" for part in ("begin", "hole", "end")),
    *(tuple(f"{start}<{part}>" for part in ("PRE", "SUF", "MID")) for start in (_SPACE, "")),
)
_SUFFIX_FIRST = (("[SUFFIX]", "[PREFIX]", ""), ("<[fim-suffix]>", "<[fim-prefix]>", "<[fim-middle]>"))
_REPOSITORY = ("<|repo_name|>", "<reponame>", "<repo_name>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", f"{_SPACE}<EOT>", "<EOT>")

TOKENS = {*_REPOSITORY, *_FILE, *_ENDS, *(token for row in (*_PREFIX_FIRST, *_SUFFIX_FIRST) for token in row)} - {""}


@dataclass(frozen=True)
class Infill:
    """A gap in a text. Any of the `TOKENS` ends what is written in it."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] | None = None  # the names and texts of others, for context
    field: str = "suffix"  # for errors

    def render(self, tokens: Collection[str], mark: Callable[[str], str]) -> str:
        """`tokens` are the vocabulary's added ones. `mark` keeps the request's text from being read as those."""
        prefix, suffix = mark(self.prefix), mark(self.suffix)
        for rows, first, second in ((_PREFIX_FIRST, prefix, suffix), (_SUFFIX_FIRST, suffix, prefix)):
            for row in rows:
                if all(token in tokens for token in row if token):
                    return f"{self._context(tokens, mark)}{row[0]}{first}{row[1]}{second}{row[2]}"
        raise invalid(self.field, "it is not supported by this model, which has no tokens for filling in the middle")

    def _context(self, tokens: Collection[str], mark: Callable[[str], str]) -> str:
        """The other files, laid out as llama-server does it, with its names for the project and for this file."""
        if self.files is None:
            return ""
        repository, file = (next((each for each in row if each in tokens), "") for row in (_REPOSITORY, _FILE))
        parts = [f"{repository}myproject\n" if repository else ""]
        for name, text in self.files:
            parts += [f"{file}{mark(name)}\n" if file else "\n\n--- snippet ---\n\n", mark(text)]
        return "".join(parts) + (f"{file}filename\n" if file else "")


def before_suffix(prompts: Sequence[object], suffix: str) -> list[Infill]:
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(texts) < len(prompts):
        raise invalid("suffix", "it needs the prompt as text")
    return [Infill(text, suffix) for text in texts]
