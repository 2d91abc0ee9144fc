"""A weight file whose header is damaged is read or refused, and costs no more memory than its size explains.

After each property test comes one that plants a fault in the product, and shows that the property test catches it.
"""

import contextlib
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

from quantmesh import QuantmeshError
from quantmesh_loader.readers.gguf import model as gguf_model
from quantmesh_loader.readers.text import read_text
from quantmesh_loader.sources.source import Source
from tests.support import loading
from tests.support.fuzz import assert_finds, examples
from tests.support.gguf_export import Type, export


@pytest.fixture(scope="module")
def safetensors_file(llama, tmp_path_factory):
    """Gives a model's file that tests may overwrite, its original header, and the size of its tensors."""
    path = shutil.copytree(llama, tmp_path_factory.mktemp("safetensors") / "model") / "model.safetensors"
    original = path.read_bytes()
    end = 8 + int.from_bytes(original[:8], "little")
    return path, original[8:end], len(original) - end


@examples(300)
@given(data=st.data())
def test_a_lying_safetensors_header_is_refused(safetensors_file, data):
    path, original_header, tensor_bytes = safetensors_file
    header = json.loads(original_header)
    entry = header[data.draw(st.sampled_from(sorted(header.keys() - {"__metadata__"})))]
    numbers = entry[data.draw(st.sampled_from(["shape", "data_offsets"]))]
    numbers[data.draw(st.integers(0, len(numbers) - 1))] += data.draw(st.integers(-(2**20), 2**70).filter(bool))
    text = json.dumps(header).encode()
    length = data.draw(st.just(len(text)) | st.integers(0, 2**64 - 1))
    with path.open("wb") as file:
        file.write(length.to_bytes(8, "little") + text)
        # The tensors are left as zeros, which take no time to write.
        file.truncate(8 + len(text) + tensor_bytes)
    with pytest.raises(QuantmeshError, match="corrupt"):
        loading.entry(path.parent).close()


def test_a_safetensors_header_that_goes_unchecked_is_caught(safetensors_file, monkeypatch):
    monkeypatch.setattr(safetensors, "safe_open", lambda *_: None)
    # The load then succeeds, fails for another reason, or crashes.
    failures = (pytest.fail.Exception, AssertionError, ValueError, OverflowError, MemoryError)
    assert_finds(failures, test_a_lying_safetensors_header_is_refused, safetensors_file=safetensors_file)


@pytest.fixture(scope="module")
def gguf_file(llama, tmp_path_factory):
    """Gives a model's file, and an offset near the end of its header."""
    path = export(llama, tmp_path_factory.mktemp("gguf") / "model.gguf", Type.F32)
    return path, path.read_bytes().rindex(b".weight") + 40


@contextlib.contextmanager
def overwritten(path, offset, patch):
    """Replaces some bytes of a file for a while."""
    with path.open("r+b", buffering=0) as file:
        file.seek(offset)
        original = file.read(len(patch))
        file.seek(offset)
        file.write(patch)
        try:
            yield
        finally:
            file.seek(offset)
            file.write(original)


@examples(400)
@given(data=st.data())
def test_a_corrupt_gguf_header_is_read_or_refused_but_never_crashes(gguf_file, data):
    path, end = gguf_file
    offset = data.draw(st.integers(4, 700) | st.integers(4, end) | st.integers(end - 2000, end))
    patch = data.draw(st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"\0" * 8, b"\xff\xff\xff\0"]))
    with overwritten(path, offset, patch):
        tracemalloc.start()
        try:
            checkpoint = gguf_model.read_checkpoint(Source(path, (path,)))
            read_text(path)
        except QuantmeshError:
            return
        finally:
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert peak < 4 * path.stat().st_size
        for tensor in checkpoint.tensors.values():
            assert tensor.read(np.array([tensor.shape[0] - 1])).shape[0] == 1


def test_a_gguf_tensor_that_may_lie_outside_its_file_is_caught(gguf_file, gguf_offsets_unchecked):
    test = test_a_corrupt_gguf_header_is_read_or_refused_but_never_crashes
    assert_finds((ValueError, OverflowError), test, gguf_file=gguf_file)
