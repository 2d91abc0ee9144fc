"""Text in and out: templates, tokenizing, stop strings, grammars and reply parsing. It imports no server."""
