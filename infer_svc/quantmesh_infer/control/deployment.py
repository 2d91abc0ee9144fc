"""One version of one checkpoint, under one set of options."""

import asyncio
import hashlib
import json
import logging
import time
import uuid
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

from google.protobuf.json_format import MessageToDict, ParseDict

from quantmesh_infer.control.capabilities import capabilities
from quantmesh_infer.control.ray import cluster
from quantmesh_infer.control.scaling_policy import History
from quantmesh_infer.worker.process import Seat
from quantmesh_protos.adapter_text import with_adapter_text
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import DeployOptions, ModelOptions
from quantmesh_protos.v1.loader_pb2 import AdapterSource, Loaded, LoadRequest
from quantmesh_protos.v1.model_pb2 import TextSpec

if TYPE_CHECKING:
    from quantmesh_infer.control.supervisor import ReplicaSupervisor

logger = logging.getLogger(__name__)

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
    text: dict[str, Any] = field(default_factory=dict)  # its `LoadedAdapter.text`, if it has one
    problem: str = ""  # why it could not be loaded again; it keeps its name, and no worker is given it

    def to_load_again(self) -> "Adapter":
        """Gives the same version of it, with no entries yet."""
        return Adapter(self.name, self.path, self.model_root, version=self.version, revision=self.revision)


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
    file_versions: dict[str, str] = field(default_factory=dict)  # as in `Loaded`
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
    is_serving: bool = False  # it has taken over its name
    last_problem: str = ""  # why the replicas that were last removed could not start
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

    @property
    def usable_adapters(self) -> list[Adapter]:
        """The adapters that its workers should hold."""
        return [each for each in self.adapters if not each.problem]

    def some_node(self) -> str | None:
        """Gives a node that one of its replicas is on."""
        return next((node for replica in self.replicas for node in replica.nodes()), None)

    def entries_on(self, node_id: str) -> list[str]:
        """Lists the folders of its entries in a node's store, with those of the adapters that requests can name."""
        by_node = self.entries, self.draft_entries, *(each.entries for each in self.served_adapters.values())
        return [entries[node_id] for entries in by_node if entries.get(node_id)]

    def is_loaded_on(self, node_id: str) -> bool:
        return all(node_id in entries for entries in (self.entries, *(each.entries for each in self.usable_adapters)))

    def forget_entries(self, node_id: str) -> None:
        for entries in (self.entries, *(each.entries for each in self.adapters)):
            entries.pop(node_id, None)

    def load_request(self, adapters: Sequence[Adapter]) -> LoadRequest:
        sources = [
            AdapterSource(
                path=each.path,
                version=each.version,
                revision=each.revision,
                model_root=each.model_root,
                may_fail=bool(each.version),  # One that has been loaded before must not keep its base from starting.
            )
            for each in adapters
        ]
        options = self.model_options().model_dump_json()
        return LoadRequest(options=options, model_root=self.model_root, version=self.version, adapters=sources)

    def accept(self, node_id: str, loaded: Loaded, adapters: Sequence[Adapter]) -> None:
        if not self.version:
            self.version, self.revision = loaded.version, loaded.revision
            self.file_versions = dict(loaded.file_versions)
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
        for adapter, found in zip(adapters, loaded.adapters, strict=True):
            if found.problem:
                self._fail_adapter(adapter, found.problem)
                continue
            if adapter.version not in ("", found.version):
                raise QuantmeshError(f"{adapter.path} is not the same on every node; give every node the same files")
            adapter.version = found.version
            adapter.revision = found.revision
            adapter.entries[node_id] = found.path
            adapter.text = MessageToDict(found.text, preserving_proto_field_name=True)

    def _fail_adapter(self, adapter: Adapter, problem: str) -> None:
        """Lets a model that is served go on without the adapter. A deploy that is still under way fails instead."""
        if not self.is_serving:
            raise QuantmeshError(
                f"the adapter {adapter.name!r:.200} cannot be loaded on the new {self.options.name!r:.200}: {problem}. "
                "To deploy without it, first run unload-adapter"
            )
        if adapter.is_served and not adapter.problem:
            logger.warning("The adapter %r of %r is not served: %s", adapter.name, self.options.name, problem)
        adapter.problem = problem

    def store_text(self) -> None:
        """Moves its text to Ray's store, which outlives this controller."""
        cluster.put(f"text/{self.id}", zlib.compress(self.text, 1))  # a tokenizer is megabytes of JSON
        self.text = b""

    def adapter_text_id(self, adapter: Adapter) -> str:
        """Names the text of an adapter's requests. Adapters with the same template share it."""
        if not adapter.text:
            return self.text_id
        return hashlib.sha256(json.dumps([self.text_id, adapter.text], sort_keys=True).encode()).hexdigest()

    def fetch_text(self, text_id: str) -> TextSpec | None:
        """Gives the model's text or an adapter's, if either has that id."""
        adapter = next((each for each in self.adapters if each.text and self.adapter_text_id(each) == text_id), None)
        if text_id != self.text_id and not adapter:
            return None
        text = TextSpec.FromString(zlib.decompress(cluster.get(f"text/{self.id}") or b""))
        return with_adapter_text(text, ParseDict(adapter.text, TextSpec())) if adapter else text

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
