"""llama.cpp's own converters from transformers and PEFT to GGUF, which `make test` unpacks beside the environment.

They run in a child process, since they bring their own release of the gguf package. One child does all the conversions,
because its imports take seconds.
"""

import atexit
import contextlib
import functools
import json
import logging
import os
import runpy
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import safetensors

SOURCE = Path(sys.prefix) / "llama.cpp"


def convert(folder, path, outtype="f32", merged=True, flags=()):
    """Runs `convert_hf_to_gguf.py FOLDER --outfile PATH --outtype TYPE FLAGS` on a model with the tests' tokenizer.

    Unless `merged`, it keeps projections of one input apart, as its earlier releases did.
    """
    _ask_child("convert", [str(folder), str(path), outtype, merged, flags])
    return path


def run_script(name, *arguments):
    """Runs one of llama.cpp's scripts as it is, so that it converts a model's real vocabulary."""
    _ask_child("run_script", [name, *map(str, arguments)])


def dequantize(source, target, kind):
    """Dequantizes the bytes in one .npy file into another, with llama.cpp's own release of the gguf package."""
    _ask_child("dequantize", [str(source), str(target), kind])


def _ask_child(task, arguments):
    child = _child()
    print(json.dumps([task, arguments]), file=child.stdin, flush=True)
    problem = json.loads(child.stdout.readline())
    assert not problem, problem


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


def _convert_in_child(folder, path, outtype, merged, flags):
    import conversion
    import convert_hf_to_gguf
    import transformers

    def set_vocab(model):
        getattr(model, "impl", model)._set_vocab_gpt2()

    config = json.loads(Path(folder, "config.json").read_text())
    model_class = conversion.get_model_class(
        (config.get("text_config", {}).get("architectures") or config["architectures"])[0]
    )
    inner_classes = [value for value in vars(model_class).values() if isinstance(value, type)]
    # It knows a tokenizer by its family or by a hash, and the tests' one is a small byte-level BPE in every family.
    replacements = [
        (conversion.base.TextModel, "get_vocab_base_pre", lambda *_: "gpt-2"),
        (transformers.AutoTokenizer, "from_pretrained", transformers.PreTrainedTokenizerFast.from_pretrained),
        *((owner, "set_vocab", set_vocab) for owner in (model_class, *inner_classes)),
    ]
    if config["model_type"] in ("qwen4_exp", "deepseek_v4"):
        # These converters need config.json as it is published, which they read if transformers does not know the type.
        replacements.append((conversion.base, "AutoConfig", None))
    if not merged:
        replacements.append((model_class, "_SHARED_INPUT_MERGES", ()))
    if model_class.supports_mtp_export and "--mmproj" not in flags:
        # The converter keeps these two flags in the class, where they would last into the next conversion.
        replacements += [(model_class, "no_mtp", False), (model_class, "mtp_only", False)]
        flags += [] if _has_head(folder) else ["--no-mtp"]
    sys.argv = ["convert", folder, "--outfile", path, "--outtype", outtype, *flags]
    with contextlib.ExitStack() as patches:
        for owner, name, value in replacements:
            patches.enter_context(mock.patch.object(owner, name, value, create=name == "set_vocab"))
        convert_hf_to_gguf.main()


def _run_script_in_child(name, *arguments):
    sys.argv = [name, *arguments]
    runpy.run_path(str(SOURCE / name), run_name="__main__")


def _dequantize_in_child(source, target, kind):
    import gguf
    import numpy as np

    np.save(target, gguf.dequantize(np.load(source), gguf.GGMLQuantizationType[kind]))


def _serve():
    """Does the task on each line of input, and answers with its traceback, or with an empty string."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    logging.disable(logging.WARNING)
    tasks = {"convert": _convert_in_child, "run_script": _run_script_in_child, "dequantize": _dequantize_in_child}
    for line in sys.stdin:
        task, arguments = json.loads(line)
        try:
            tasks[task](*arguments)
            problem = ""
        except BaseException:
            problem = traceback.format_exc()
        print(json.dumps(problem), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
