"""What each flag of vLLM and llama-server means here. `arguments.py` applies the table.

Only a flag that cannot change an answer may have a notice. Any other is a synonym, or is refused.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Synonym:
    """The flag sets an option of quantmesh."""

    # This is an option's name, `model`, or an option and one of its keys with a dot between them.
    option: str
    # The value is either fixed, or computed from the one that was given.
    value: str | Callable[[str], str] = str
    # The flag sets these other options too.
    also: Mapping[str, str] = field(default_factory=dict)
    notice: str = ""
    # In a command that lacks the option, the flag sets this one, which is a model's default for the same thing.
    default_in: str = ""


@dataclass(frozen=True)
class Notice:
    """The flag is not needed, and the user is told why."""

    reason: str


@dataclass(frozen=True)
class Refusal:
    """The flag cannot be honoured, and the user is told what to do instead."""

    way_out: str


# None means that the flag asks for what quantmesh does anyway.
Outcome = Synonym | Notice | Refusal | None
# These patterns match any value, and a value that was left out.
ANY = "*"
ABSENT = ""
# Together, these two pseudo-options make up `model`.
HUB_REPOSITORY = "hub_repository"
HUB_FILE = "hub_file"


def _count(text: str) -> str:
    """Reads vLLM's suffixes: 32k is 32,000, and 32K is 32,768."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text)):
        return text
    base = 1024 if match[2].isupper() else 1000
    power = 1 + "kmg".index(match[2].lower())
    return str(round(float(match[1]) * base**power))


def _cache_type(dtype: str) -> Synonym:
    return Synonym("kv_cache_dtype", dtype, notice=f"keys and values are both stored as {dtype}")


_DEFAULTS = "override_generation_config"
_IN_REQUEST = "send it in each request, or give a default in --override-generation-config"
_ALWAYS = Notice("that is always on")
_SELF_TUNED = Notice("the engine settles this itself")
_VLLM_TUNING = Notice("the engine settles this itself; with --engine vllm, give it in --engine-kwargs")
_DRAFTS = Notice("speculation is on, chooses its drafts' lengths, and never changes the text")
_DETECTED = Notice("a model's task is detected from its files")
_LOGGING = Notice("the log goes to standard error, with one line for each request")
_ADAPTERS = Notice("adapters of any rank and number need only --lora-modules")
_FROM_FILES = Refusal("this is read from the model's files; change it in a copy of its config.json or GGUF metadata")
_CLUSTER = Refusal(
    "for several machines, start Ray on each, and give --ray-address with --replicas or --pipeline-parallel-size"
)
_EIGHT_BITS = Refusal("the KV cache is float16, bfloat16, float32 or int8; give --kv-cache-dtype int8")

# A key lists a flag's names, with spaces between them. Names and values may have wildcards, and the first match counts.
# A flag that takes a value has a table of outcomes by value; if that has ABSENT, the value may be left out. A flag that
# is always refused needs no such table. A flag that quantmesh has too is listed only for the values that differ.
FLAGS: dict[str, Outcome | dict[str, Outcome]] = {
    # The model
    "-m --model --models-dir": {ANY: Synonym("model")},
    "-hf -hfr --hf-repo": {ANY: Synonym(HUB_REPOSITORY)},
    "-hff --hf-file": {ANY: Synonym(HUB_FILE)},
    "-a --alias": {
        "*,*": Synonym("served_model_name", lambda names: json.dumps(names.split(","))),
        ANY: Synonym("served_model_name"),
    },
    "-q": {ANY: Synonym("quantization")},
    "--dtype": {"half": Synonym("dtype", "float16"), "float": Synonym("dtype", "float32")},
    "-mu --model-url -dr --docker-repo --*-default": Refusal("give a file, a folder or a Hugging Face Hub id as MODEL"),
    "-hft --hf-token": Refusal("set HF_TOKEN"),
    "--download-dir": Refusal("set HF_HUB_CACHE"),
    "--offline": Refusal("set HF_HUB_OFFLINE=1"),
    "--models-preset": Refusal("list the models in a mesh file, for --config"),
    "--models-max": {ANY: Notice("idle models sleep when memory is short")},
    "--sleep-idle-seconds": {"-1": None, ANY: Synonym("idle_timeout", also={"min_replicas": "0"})},
    "--enable-sleep-mode": Refusal("give --min-replicas 0, and an idle model sleeps"),
    "--rope-* --yarn-* --hf-overrides --hf-config-path --override-kv --disable-sliding-window": _FROM_FILES,
    "--tokenizer-mode --config-format --model-impl": {
        "auto": None,
        ANY: Refusal("files are read in Hugging Face's layout, or as GGUF"),
    },
    "--tokenizer-revision --code-revision": Refusal("--revision holds for all of a model's files"),
    "--embedding --embeddings --rerank --reranking": _DETECTED,
    "--runner --task": {ANY: _DETECTED},
    "--pooling --pooler-config --override-pooler-config --embd-normalize --convert": Refusal(
        "pooling follows the model's sentence-transformers files, or its GGUF metadata"
    ),
    # Images
    "--no-mmproj --no-mmproj-auto --language-model-only": Synonym("limit_mm_per_prompt", "image=0"),
    "-mm": {ANY: Synonym("mmproj")},
    "--mmproj-auto --mmproj-offload": None,
    "--no-mmproj-offload": Notice("the vision tower runs where its model does"),
    "--mm-encoder-tp-mode --mm-processor-cache-*": {ANY: _SELF_TUNED},
    "--mm-processor-kwargs --image-min-tokens": Refusal("an image's size follows the model; see --image-max-tokens"),
    "-mmu --mmproj-url": Refusal("download the file, and give it in --mmproj"),
    "--allowed-local-media-path --media-path": Refusal("a request never reads a local file; send a data: URL"),
    # Adapters
    "--enable-lora": _ADAPTERS,
    "--max-loras --max-lora-rank --max-cpu-loras": {ANY: _ADAPTERS},
    "--lora --lora-scaled": Refusal("give --lora-modules NAME=FILE, and ask for the model NAME"),
    "--control-vector*": Refusal("there are no control vectors; --lora-modules takes adapters"),
    # Context and memory
    "-c --ctx-size --max-model-len": {"0 -1 auto": None, ANY: Synonym("max_model_len", _count)},
    "--kv-cache-memory-bytes": {ANY: Synonym("kv_cache_memory_bytes", _count)},
    "-np --parallel": {"-1": None, ANY: Synonym("max_num_seqs")},
    "-ctk --cache-type-k -ctv --cache-type-v": {
        "f16": _cache_type("float16"),
        "bf16": _cache_type("bfloat16"),
        "f32": _cache_type("float32"),
        "q8_0": _cache_type("int8"),
        ANY: _EIGHT_BITS,
    },
    "--kv-cache-dtype": {"fp8*": _EIGHT_BITS},
    "--cache-prompt -kvu --kv-unified -cb --cont-batching --enable-chunked-prefill --no-context-shift": _ALWAYS,
    "--no-cache-prompt": Refusal("give --no-enable-prefix-caching"),
    "--context-shift --keep": Refusal("the context never shifts; shorten the prompt, or raise --max-model-len"),
    "-fa --flash-attn -fit --fit": {f"{ABSENT} on off auto 0 1": _SELF_TUNED},
    "--mlock --mmap --no-mmap --repack -nr --no-repack --warmup --no-warmup --swa-full": _SELF_TUNED,
    "-b --batch-size -ub --ubatch-size --cache-reuse -cram --cache-ram -ctxcp --ctx-checkpoints": {ANY: _SELF_TUNED},
    "-dt --defrag-thold -sps --slot-prompt-similarity -lm --load-mode -fitt --fit-target": {ANY: _SELF_TUNED},
    "--enforce-eager --no-enforce-eager --async-scheduling --disable-custom-all-reduce": _VLLM_TUNING,
    "-ep --enable-expert-parallel": _VLLM_TUNING,
    "--max-num-batched-tokens --block-size --swap-space -cc --compilation-config --attention-backend": {
        ANY: _VLLM_TUNING
    },
    "--distributed-executor-backend --guided-decoding-backend --api-server-count -asc": {ANY: _VLLM_TUNING},
    # Processors
    "-t": {"0 -1": None, ANY: Synonym("threads")},
    "--threads": {"-1": None},
    "-tb --threads-batch --threads-http --numa --prio --poll": {ANY: _SELF_TUNED},
    "-C --cpu-mask* -Cr --cpu-range* --cpu-strict*": Refusal("start it under taskset"),
    "-ngl --gpu-layers --n-gpu-layers": {
        "0": Synonym("device", "cpu"),
        ANY: Notice("the whole model runs on a GPU if there is one, and otherwise on the CPU"),
    },
    "-dev --device": {
        "none": Synonym("device", "cpu"),
        "CUDA[0-9]* ROCm[0-9]*": Refusal("give --device cuda, and choose the cards with CUDA_VISIBLE_DEVICES"),
    },
    "-cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor -nkvo --no-kv-offload --cpu-offload-gb": Refusal(
        "a model is not split between a GPU and the CPU; give --device cpu, or shrink it with --quantization auto"
    ),
    "-tp": {ANY: Synonym("tensor_parallel_size")},
    "-dp --data-parallel-size": {ANY: Synonym("replicas")},
    "-pp": {ANY: Synonym("pipeline_parallel_size")},
    "-sm --split-mode -ts --tensor-split -mg --main-gpu": Refusal(
        "split the model with --tensor-parallel-size or --pipeline-parallel-size, "
        "and choose the cards with CUDA_VISIBLE_DEVICES"
    ),
    "--data-parallel-* --headless --nnodes --node-rank --master-addr --rpc": _CLUSTER,
    # Speculation
    "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf": {
        ANY: Synonym("speculative_config.model")
    },
    "--spec-type": {
        "none": Synonym("speculative_config.method", "none"),
        "draft-mtp": Synonym("speculative_config.method", "mtp"),
        "draft-simple ngram-*": _DRAFTS,
        ANY: Refusal("--speculative-config has the methods ngram, draft_model and mtp"),
    },
    "--draft --draft-* --spec-draft-n-* --spec-draft-p-* --spec-ngram-* -ngld --*-gpu-layers-draft": {ANY: _DRAFTS},
    # Chat
    "--jinja --enable-auto-tool-choice": _ALWAYS,
    "--no-jinja": Refusal("templates are always Jinja; --chat-template takes another"),
    "--chat-template-file": {ANY: Synonym("chat_template")},
    "--chat-template-content-format": {"auto": None, ANY: Refusal("text parts are joined; leave it out")},
    "--reasoning-format": {
        "none": Synonym("reasoning_parser", "none"),
        "auto deepseek": Synonym("reasoning_parser", "auto"),
        ANY: Refusal("give --reasoning-parser auto or none"),
    },
    "--reasoning-budget": {"-1": None, ANY: Refusal("send thinking_token_budget in each request")},
    "-rea --reasoning": {"auto": None, ANY: Refusal("send reasoning_effort in each request")},
    "--reasoning-effort": Refusal("send reasoning_effort in each request"),
    "--chat-template-kwargs": {ANY: Synonym("default_chat_template_kwargs")},
    "--tool-parser-plugin --reasoning-parser-plugin": Refusal("the formats are found from the chat template"),
    # Sampling
    "--temp --temperature": {ANY: Synonym("temperature", default_in=f"{_DEFAULTS}.temperature")},
    "-n --predict --n-predict": {"-1": None, ANY: Synonym("max_tokens", default_in=f"{_DEFAULTS}.max_new_tokens")},
    "-sys --system-prompt": {ANY: Synonym("system_prompt", default_in="default_system_prompt")},
    "--top-k": {ANY: Synonym(f"{_DEFAULTS}.top_k")},
    "--top-p": {ANY: Synonym(f"{_DEFAULTS}.top_p")},
    "--min-p": {ANY: Synonym(f"{_DEFAULTS}.min_p")},
    "-s --seed": {"-1": None, ANY: Refusal(_IN_REQUEST)},
    "--generation-config": {"auto": None, ANY: Refusal(_IN_REQUEST)},
    "--*-penalty": Refusal(_IN_REQUEST),
    "-l --logit-bias --ignore-eos": Refusal("send it in each request"),
    "--grammar* -j -jf --json-schema*": Refusal("send grammar or response_format in each request"),
    "--samplers --mirostat* --dry-* --xtc-* --dynatemp-* --typical* --top-n*sigma --repeat-last-n": Refusal(
        "llama.cpp's own samplers are not here; a request takes temperature, top_k, top_p, min_p and the penalties"
    ),
    # The server
    "--ssl-key-file": {ANY: Synonym("ssl_keyfile")},
    "--ssl-cert-file": {ANY: Synonym("ssl_certfile")},
    "--ssl-ca-certs --ssl-cert-reqs": Refusal("clients are known by --api-key, and not by certificates"),
    "--cors-origins": {ANY: Synonym("allowed_origins")},
    "--api-key-file": Refusal("list the keys under api_key in a mesh file, or set QUANTMESH_API_KEY"),
    "--api-prefix --root-path --path --middleware --uds": Refusal("put a reverse proxy in front"),
    "--metrics --enable-prompt-tokens-details --ui --webui": _ALWAYS,
    "--no-ui --no-webui": Notice("the page is always there, and --api-key guards its data"),
    "--scheduling-policy": {ANY: Notice("a request's priority always counts")},
    "--enable-tokenizer-info-endpoint": _ALWAYS,
    "--slots --no-slots --props": Notice("quantmesh status and /metrics show what runs"),
    "-to --timeout": {ANY: Notice("a reply may take any time")},
    "-v --verbose --log-disable --log-timestamps --*able-log-requests --disable-log-stats": _LOGGING,
    "--disable-uvicorn-access-log": _LOGGING,
    "-lv --verbosity --log-verbosity --uvicorn-log-level": {ANY: _LOGGING},
    "--log-file": Refusal("redirect standard error"),
    "--*.*": Refusal(
        "give an option's keys together, as in --speculative-config method=ngram,num_speculative_tokens=4"
    ),
}
