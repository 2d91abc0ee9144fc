"""Everything that the gateway does with text. It imports no server, so `LLM` uses it too.

A request enters through `generation.plan`, or through `pooling.Pooling` if it asks for vectors. Each package below
imports only those that are listed after it.

    output/        turns generated tokens into text, and applies stop strings
    grammars/      writes the request's schema and tools as one grammar
    prompts/       renders a conversation through its chat template, and tokenizes it
    replies/       describes how models write reasoning and tool calls, and parses those as they stream
    json_grammar/  turns a JSON schema into a grammar

Templates and schemas are first run in a child process (`sandbox.py`), because either can loop, fill memory or overflow
a native stack.
"""
