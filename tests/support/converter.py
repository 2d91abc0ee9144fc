"""llama.cpp's own converter from transformers to GGUF, which `make test` unpacks beside the environment.

It runs in one child process, since it brings its own release of the gguf package.
"""

import atexit
import contextlib
import functools
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import safetensors

SOURCE = Path(sys.prefix) / "llama.cpp"


def convert(folder, path, outtype="f32", merged=True):
    """What `convert_hf_to_gguf.py FOLDER --outfile PATH --outtype TYPE` writes.

    Unless `merged`, it keeps projections of one input apart, as its earlier releases did.
    """
    child = _child()
    print(json.dumps([str(folder), str(path), outtype, merged]), file=child.stdin, flush=True)
    problem = json.loads(child.stdout.readline())
    assert not problem, problem
    return path


@functools.cache
def _child():
    variables = os.environ | {"PYTHONPATH": f"{SOURCE}:{SOURCE}/gguf-py", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    child = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables
    )
    atexit.register(child.communicate)
    return child


def _has_head(folder):
    with safetensors.safe_open(Path(folder, "model.safetensors"), "numpy") as file:
        return "mtp.fc.weight" in file.keys()  # noqa: SIM118 (it is no mapping)


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    import logging

    import conversion
    import convert_hf_to_gguf
    import transformers

    logging.disable(logging.WARNING)
    # It knows a tokenizer by its family or by a hash, and the tests' one is a small byte-level BPE in every family.
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
    for line in sys.stdin:
        folder, path, outtype, merged = json.loads(line)
        try:
            config = json.loads(Path(folder, "config.json").read_text())
            kind = conversion.get_model_class(config["architectures"][0])
            for each in (kind, *(inner for inner in vars(kind).values() if isinstance(inner, type))):
                each.set_vocab = lambda self: getattr(self, "impl", self)._set_vocab_gpt2()
            flags = ["--no-mtp"] if kind.supports_mtp_export and not _has_head(folder) else []
            sys.argv = ["convert", folder, "--outfile", path, "--outtype", outtype, *flags]
            with contextlib.nullcontext() if merged else mock.patch.object(kind, "_SHARED_INPUT_MERGES", ()):
                convert_hf_to_gguf.main()
            problem = ""
        except BaseException:
            problem = traceback.format_exc()
        print(json.dumps(problem), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
