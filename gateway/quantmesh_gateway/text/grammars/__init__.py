"""Writes the grammar that holds a reply to its format, its tools and its schema, in llguidance's dialect of Lark.

`request_grammar.py` is the way in. `layout.py` writes the frame of the reply, and `json_grammar/` writes JSON values.
`parameters.py` writes arguments in any other syntax.

llguidance cannot look ahead, and its lexer never goes back. Much here works around that: for example, a raw string's
lexeme also takes the tag that follows its closing.
"""
