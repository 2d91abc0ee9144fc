"""The structure of a chat's reply: thoughts, the answer and tool calls, in the formats of `formats.py`."""
