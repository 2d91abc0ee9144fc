import pytest

from tests.support import llama_cpp
from tests.support.gguf_export import export


@pytest.fixture(scope="session")
def smol_gguf(smol, tmp_path_factory):
    """Gives a function from a GGUF type's name to SmolLM2-135M as a file of that type."""
    folder = tmp_path_factory.mktemp("smol")
    export(smol, folder / "F16.gguf")

    def file(kind):
        path = folder / f"{kind}.gguf"
        return path if path.exists() else llama_cpp.quantize(folder / "F16.gguf", path, kind)

    yield file
    for path in folder.iterdir():
        path.unlink()
