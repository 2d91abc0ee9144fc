"""Builds llama.cpp for this processor, and makes the benchmarks' model files with it."""

import os
import subprocess
import sys
from pathlib import Path

CACHE = Path(__file__).parent.parent / ".cache"
RELEASE = "llama-cpp-python==0.3.38"  # Its source distribution holds all of llama.cpp.

_CMAKE_ARGS = (
    "-DLLAVA_BUILD=OFF -DLLAMA_BUILD_TOOLS=ON -DLLAMA_TOOLS_INSTALL=ON -DLLAMA_BUILD_SERVER=ON "
    "-DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DGGML_RPC=ON "
)
_AVX2_ARGS = "-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON"
# GCC 12 takes the stores that configure AMX's tiles for dead ones, and llama.cpp then dies of an illegal instruction.
_AMX_ARGS = " '-DCMAKE_CXX_FLAGS=-fno-tree-dse -fno-dse'"


def tool(name: str) -> list[str]:
    """The command that runs one of llama.cpp's programs. If QUANTMESH_ISA holds us to AVX2, it holds llama.cpp too."""
    if os.environ.get("QUANTMESH_ISA") == "avx2":
        folder = CACHE / "llama.cpp-avx2"
        processor = _AVX2_ARGS
    else:
        has_amx = "amx_int8" in Path("/proc/cpuinfo").read_text()
        folder = CACHE / "llama.cpp"
        processor = "-DGGML_NATIVE=ON" + (_AMX_ARGS if has_amx else "")
    if not (folder / "bin" / name).exists():
        print("Building llama.cpp, which takes about ten minutes on two cores", flush=True)
        install = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--no-deps", "--upgrade", "--target"]
        arguments = _CMAKE_ARGS + processor
        subprocess.run([*install, str(folder), RELEASE], env=os.environ | {"CMAKE_ARGS": arguments}, check=True)
    return ["env", f"LD_LIBRARY_PATH={folder / 'lib'}", str(folder / "bin" / name)]


def smol_folder(size: str) -> Path:
    from tests.support.tiny import download

    return Path(download(f"HuggingFaceTB/SmolLM2-{size}-Instruct"))


def importance_matrix(size: str) -> Path:
    from benchmarks.texts import TRAINING

    path = CACHE / f"SmolLM2-{size}-Instruct.imatrix.gguf"
    if not path.exists():
        print(f"Making {path.name}", flush=True)
        (text := path.with_suffix(".txt")).write_text("\n".join(TRAINING.values()))
        options = ["-m", model_file(size, "Q8_0"), "-f", text, "-o", path, "--parse-special", "--no-ppl", "--offline"]
        subprocess.run([*tool("llama-imatrix"), *map(str, options)], check=True, capture_output=True)
    return path


def model_file(size: str, kind: str, weighted: bool = False) -> Path:
    """SmolLM2 of that size, as `llama-quantize` writes it. If it is `weighted`, that is with an importance matrix."""
    path = CACHE / f"SmolLM2-{size}-Instruct.{'i1-' if weighted else ''}{kind}.gguf"
    if path.exists():
        return path
    print(f"Making {path.name}", flush=True)
    CACHE.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    if kind == "F16":
        from tests.support.gguf_export import export

        export(smol_folder(size), partial)
    else:
        matrix = ["--imatrix", str(importance_matrix(size))] if weighted else []
        command = [*tool("llama-quantize"), *matrix, str(model_file(size, "F16")), str(partial), kind]
        subprocess.run(command, check=True, capture_output=True)
    return partial.rename(path)
