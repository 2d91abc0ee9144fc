"""The bounds on one request. They are far above real use, and keep one client from taking a server's time or memory."""

BODY_BYTES = 16 << 20
# This bounds the bodies of all open requests together.
HELD_BYTES = 256 << 20
JSON_DEPTH = 64
# This bounds all the schemas of one request together.
GRAMMAR_BYTES = 1 << 20
TOOLS = 512

# A request may ask for N outputs for each prompt, and for OUTPUTS in all.
N = 128
OUTPUTS = 1024
STOPS = 256
STOP_LENGTH = 1024
LOGPROBS = 20

# A request may have this many inputs to embed, or documents to rerank.
POOLED = 2048
# Such an input is read up to POOLED_CHARACTERS, or up to CHARACTERS_PER_TOKEN for each wanted token if that is more.
POOLED_CHARACTERS = 1 << 18
CHARACTERS_PER_TOKEN = 32

# An image may have this many pixels, and this many on a side.
IMAGE_PIXELS = 64_000_000
IMAGE_SIDE = 65_535
# Unless --limit-mm-per-prompt says otherwise, a request may have this many images.
IMAGES = 999
# These bound the downloads of all of a request's images together, and the redirects of each.
FETCH_BYTES = 32 << 20
FETCH_SECONDS = 10
FETCH_REDIRECTS = 5

# The routes that only tokenize or detokenize take this many tokens.
TOKENIZED = 1 << 20
# The chat page formats a reply up to this size, and shows a longer one as plain text.
MARKDOWN_BYTES = 64 << 10

# The sandbox gets this much processor time and memory to render a template or check a schema.
SANDBOX_SECONDS = 2
SANDBOX_BYTES = 1 << 30
# A history with k times this many messages and tool calls gets k * k seconds more, up to RENDER_SECONDS.
RENDERED_IN_A_SECOND = 500
RENDER_SECONDS = 300

# A client must send or take the next bytes within this time.
STALL_SECONDS = 60
