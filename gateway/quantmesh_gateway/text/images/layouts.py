"""Says which tokens stand for an image in each family's prompts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from quantmesh_gateway.text.images.tiling import Tiles
from quantmesh_protos.v1.vision_pb2 import Tile, Tiling

# A piece is text, or a count of the padding tokens whose embeddings the tower replaces.
Pieces = Iterator[str | int]


@dataclass(frozen=True)
class Layout:
    """A family's tokens for images.

    Attributes:
        placeholder: A chat template writes this token for an image, and `expand` gives what takes its place.
        paddings: The first of these that the tokenizer has is the padding token.
        before: A template writes this before the placeholder, and `after` behind it.
    """

    placeholder: str
    paddings: tuple[str, ...]
    expand: Callable[[Tiles], Pieces]
    before: str = ""
    after: str = ""

    @property
    def as_written(self) -> str:
        return self.before + self.placeholder + self.after


def _tokens(tile: Tile) -> int:
    return tile.rows * tile.columns


def _between(opening: str, closing: str) -> Callable[[Tiles], Pieces]:
    return lambda tiles: iter((opening, tiles.tokens, closing))


def _idefics3(tiles: Tiles) -> Pieces:
    border = "<fake_token_around_image>"
    for row, row_tiles in enumerate(tiles.grid, start=1):
        for column, tile in enumerate(row_tiles, start=1):
            yield from (f"{border}<row_{row}_col_{column}>", _tokens(tile))
        yield "\n"
    if tiles.grid:
        yield "\n"
    assert tiles.whole
    yield from (f"{border}<global-img>", _tokens(tiles.whole), border)


def _pixtral(tiles: Tiles) -> Pieces:
    assert tiles.whole
    for _ in range(tiles.whole.rows - 1):
        yield from (tiles.whole.columns, "[IMG_BREAK]")
    yield from (tiles.whole.columns, "[IMG_END]")


def _lfm2(tiles: Tiles) -> Pieces:
    yield "<|image_start|>"
    for row, row_tiles in enumerate(tiles.grid, start=1):
        for column, tile in enumerate(row_tiles, start=1):
            yield from (f"<|img_row_{row}_col_{column}|>", _tokens(tile))
    if tiles.whole:
        yield from ("<|img_thumbnail|>" if tiles.grid else "", _tokens(tiles.whole))
    yield "<|image_end|>"


LAYOUTS: Mapping[int, Layout] = {
    Tiling.IDEFICS3: Layout("<image>", ("<image>",), _idefics3),
    Tiling.QWEN: Layout("<|image_pad|>", ("<|image_pad|>",), _between("", ""), "<|vision_start|>", "<|vision_end|>"),
    # Gemma 3's vocabulary in GGUF ends just before its padding token for images.
    Tiling.GEMMA3: Layout(
        "<start_of_image>", ("<image_soft_token>", "<pad>"), _between("\n\n<start_of_image>", "<end_of_image>\n\n")
    ),
    Tiling.GEMMA4: Layout("<|image|>", ("<|image|>",), _between("<|image>", "<image|>")),
    Tiling.PIXTRAL: Layout("[IMG]", ("[IMG]",), _pixtral),
    Tiling.LFM2: Layout("<image>", ("<image>",), _lfm2),
}
