"""A chat's images, from their parts to their tokens.

`chat_images.py` has each image go through the chat template as a marker, and then gives it its tokens. `files.py` gets
its file, `tiling.py` decides how it is scaled and cut, and `layouts.py` which tokens stand for the tiles.
"""
