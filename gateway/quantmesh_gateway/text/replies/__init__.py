"""The structure of a chat's reply: reasoning, the answer and tool calls.

A row of `formats.py` holds a format's patterns. The streaming parser (`parser.py`), example calls (`writer.py`) and the
grammar (`grammars/`) are all derived from that row, so they cannot disagree. These words are used throughout:

    thought      one block of reasoning, such as the text between <think> and </think>
    channel      a part of a reply that has tags around it, in formats such as Harmony where the answer has tags too
    marker       the text that begins a reply's tool calls
    tag          an added token that llguidance matches by its id, and never as text
    placeholder  the lone surrogate that stands for such a token in the parser's input
"""
