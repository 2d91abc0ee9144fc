"""The structure of a chat's reply: thoughts, the answer and tool calls, in the formats of `reply_formats.py`."""
