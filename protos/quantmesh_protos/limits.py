"""The bounds on one request. They are far above real use, and keep one client from taking a server's time or memory."""

BODY_BYTES = 16 << 20
HELD_BYTES = 256 << 20  # of all open requests together
JSON_DEPTH = 64
GRAMMAR_BYTES = 1 << 20  # of a request's schemas together
N = 128
OUTPUTS = 1024  # prompts times n
POOLED = 2048  # inputs to embed, or documents to rerank
# Such an input is read for so many characters, or for so many for each token that is wanted, whichever is more.
POOLED_CHARACTERS = 1 << 18
CHARACTERS_PER_TOKEN = 32
STOPS, STOP_LENGTH = 256, 1024
LOGPROBS = 20
TOOLS = 512
TOKENIZED = 1 << 20  # tokens that are tokenized or detokenized without generating
MARKDOWN_BYTES = 64 << 10  # of a reply that the page formats; a longer one is shown plain
SANDBOX_SECONDS = 2  # of processor time, to render a template or check a schema
RENDERED_IN_A_SECOND = 500  # messages and calls; k times as many get k * k seconds more
RENDER_SECONDS = 300  # for the longest history
SANDBOX_BYTES = 1 << 30
STALL_SECONDS = 60  # for a client to send or take the next bytes
