"""Makes sure that an image can be decoded before a worker gets it, and remembers which could."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from quantmesh_protos import image_files
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.v1.vision_pb2 import Image

_REMEMBERED = 4096
# A small file can take 256 MB once it is decoded, so only this many are decoded at once.
_DECODING = threading.Semaphore(2)


class CheckedImages:
    """An agent sends all of its screenshots again on every turn. Threads may share this."""

    def __init__(self) -> None:
        self._known: OrderedDict[tuple[str, bytes], None] = OrderedDict()
        self._lock = threading.Lock()

    def check(self, images: Iterable[Image], salt: str) -> None:
        """The salt keeps one caller from learning, by the time that this takes, what another has sent."""
        for number, image in enumerate(images, start=1):
            key = (salt, image.digest)
            if key not in self._known:
                try:
                    with _DECODING:
                        image_files.check_pixels(image.file)
                except InvalidArgumentError as error:
                    raise invalid("messages", f"image {number}: {error}") from None
            with self._lock:
                self._known[key] = None
                self._known.move_to_end(key)
                if len(self._known) > _REMEMBERED:
                    self._known.popitem(last=False)
