"""A stream about a picture outlives its worker."""

from tests.support import vision
from tests.support.traffic import connect


def test_a_reply_about_pictures_goes_on_with_the_same_text_after_a_kill(server, seeing):
    server.cli("deploy", seeing("qwen3_vl"), "--served-model-name", "seer", "--threads", 1)

    def stream(salt):
        extra = {"ignore_eos": True, "cache_salt": salt}
        chunks = connect(server.url).chat.completions.create(
            model="seer", messages=vision.CHAT, max_tokens=900, seed=1, stream=True, extra_body=extra
        )
        return filter(None, (chunk.choices[0].delta.content for chunk in chunks))

    whole = "".join(stream("first"))
    [worker] = server.workers("seer")
    pieces = stream("second")
    first = next(pieces)
    worker.kill()
    assert first + "".join(pieces) == whole
    assert server.workers("seer") not in ([], [worker])
