"""One version of one checkpoint, under one set of options."""

import asyncio
import hashlib
import json
import time
import uuid
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

from google.protobuf.json_format import MessageToDict

from quantmesh_infer.control import cluster
from quantmesh_infer.control.scaling_policy import History
from quantmesh_infer.worker.process import Seat
from quantmesh_protos.capabilities import capabilities
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import DeployOptions, ModelOptions
from quantmesh_protos.v1.loader_pb2 import AdapterSource, Loaded, LoadRequest
from quantmesh_protos.v1.model_pb2 import TextSpec

if TYPE_CHECKING:
    from quantmesh_infer.control.supervisor import ReplicaSupervisor

_UNSAVED = ("options", "text", "replicas", "first_load", "history", "adapters", "last_gpu_seats")


@dataclass(eq=False)
class Adapter:
    """One version of a LoRA adapter, under one name."""

    name: str
    path: str
    model_root: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_served: bool = False  # workers hold it a little before that, and until its last request has finished
    version: str = ""
    revision: str = ""
    entries: dict[str, str] = field(default_factory=dict)  # by node


@dataclass(eq=False)
class Deployment:
    options: DeployOptions
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    asked: dict[str, Any] = field(default_factory=dict)  # the options as the user gave them, and has scaled them since
    model_root: str = ""  # bounds the files that it may read
    # The first load settles these, and every later one, on any node, must find the same.
    version: str = ""
    revision: str = ""  # the Hub's commit
    quant_kwargs: dict[str, Any] | None = None  # with any budget that the node chose
    passed_through: bool = False  # workers read the checkpoint itself, so each start needs a load to check it
    text: bytes = b""  # a `TextSpec`, until it is in Ray's store
    text_id: str = ""  # its digest, by which gateways ask for it
    capabilities: list[str] = field(default_factory=list)
    weights: dict[str, Any] = field(default_factory=dict)  # a `WeightSummary`
    entries: dict[str, str] = field(default_factory=dict)  # by node, so that a restart needs no loader or checkpoint
    draft_entries: dict[str, str] = field(default_factory=dict)  # likewise; empty without a draft model
    adapters: list[Adapter] = field(default_factory=list)
    vocab_size: int = 0
    max_model_len: int = 0  # that the gateways admit
    restarts: int = 0  # of all the replicas that it has had
    wakes: int = 0
    history: History = field(default_factory=lambda: History(time.monotonic()))
    replicas: list["ReplicaSupervisor"] = field(default_factory=list)
    last_gpu_seats: list[Seat] = field(default_factory=list)  # where a replica last started; the next may too
    first_load: asyncio.Lock = field(default_factory=asyncio.Lock)  # of a model that calibrates, which one node does

    @property
    def statistics(self) -> str:
        """The digest of what calibration gathered, if it did."""
        return self.version.partition("+")[2]

    @property
    def is_asleep(self) -> bool:
        return self.options.may_sleep and not self.replicas

    @property
    def is_growing(self) -> bool:
        """Whether a caller is waiting for new replicas."""
        return not all(replica.first_start.done() for replica in self.replicas)

    @property
    def compiles(self) -> bool:
        """Whether its workers use a GPU or vLLM, and not the CPU kernels."""
        return self.options.device == "cuda" or self.options.engine == "vllm"

    def model_options(self) -> ModelOptions:
        """Gives the options that a loader or a worker gets."""
        settled = {"revision": self.revision, "quant_kwargs": self.quant_kwargs}
        return self.options.for_model().model_copy(update={key: value for key, value in settled.items() if value})

    @property
    def served_adapters(self) -> dict[str, Adapter]:
        return {each.name: each for each in self.adapters if each.is_served}

    def is_loaded_on(self, node_id: str) -> bool:
        return all(node_id in entries for entries in (self.entries, *(each.entries for each in self.adapters)))

    def forget_entries(self, node_id: str) -> None:
        for entries in (self.entries, *(each.entries for each in self.adapters)):
            entries.pop(node_id, None)

    def load_request(self, adapters: Sequence[Adapter]) -> LoadRequest:
        sources = [
            AdapterSource(path=each.path, version=each.version, revision=each.revision, model_root=each.model_root)
            for each in adapters
        ]
        options = self.model_options().model_dump_json()
        return LoadRequest(options=options, model_root=self.model_root, version=self.version, adapters=sources)

    def accept(self, node_id: str, loaded: Loaded, adapters: Sequence[Adapter]) -> None:
        if not self.version:
            self.version, self.revision = loaded.version, loaded.revision
            self.passed_through = loaded.passed_through
            self.quant_kwargs = json.loads(loaded.quant_kwargs)
            self.weights = MessageToDict(loaded.weights)
            self.text = loaded.text.SerializeToString(deterministic=True)
            self.text_id = hashlib.sha256(self.text).hexdigest()
            self.capabilities = capabilities(loaded.text)
        elif loaded.version != self.version:
            raise QuantmeshError(
                f"{self.options.model} is not the same on every node, or changed while it was being deployed; "
                "give every node the same files, and deploy it again"
            )
        self.entries[node_id], self.draft_entries[node_id] = loaded.path, loaded.draft_path
        for adapter, own in zip(adapters, loaded.adapters, strict=True):
            if adapter.version not in ("", own.version):
                raise QuantmeshError(f"{adapter.path} is not the same on every node; give every node the same files")
            adapter.version, adapter.revision, adapter.entries[node_id] = own.version, own.revision, own.path

    def store_text(self) -> None:
        """Moves its text to Ray's store, which outlives this controller."""
        cluster.put(f"text/{self.id}", zlib.compress(self.text, 1))  # a tokenizer is megabytes of JSON
        self.text = b""

    def fetch_text(self) -> TextSpec:
        return TextSpec.FromString(zlib.decompress(cluster.get(f"text/{self.id}") or b""))

    def delete_text(self) -> None:
        cluster.delete(f"text/{self.id}")

    def record(self) -> dict[str, Any]:
        """Describes it for Ray's store, without its replicas."""
        saved = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _UNSAVED}
        return saved | {
            "options": self.options.model_dump(),
            "adapters": list(map(asdict, self.served_adapters.values())),
        }

    @classmethod
    def restore(cls, record: dict[str, Any]) -> Self:
        values: dict[str, Any] = record | {"options": DeployOptions(**record["options"])}
        values["adapters"] = [Adapter(**each) for each in record["adapters"]]
        return cls(**values)
