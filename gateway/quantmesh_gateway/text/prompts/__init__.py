"""From a request to the token ids of its prompt.

`encoder.py` is the way in. For a chat, `chat_template.py` has `history.py` fit the conversation to the template, and
renders it with `jinja.py` in the sandbox. `special_tokens.py` keeps the request's text from being read as special
tokens.

Nothing here knows a model by its name. What a template needs is found by rendering small chats through it: its formats
in `probe.py`, the orders of roles that it takes in `turns.py`, and what it shows of a schema in `shown_schemas.py`.
"""
