"""A deployment is one version of one checkpoint, under one set of options, with its adapters and replicas."""

import asyncio
import hashlib
import json
import logging
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from google.protobuf.json_format import MessageToDict

from quantmesh_infer.control.capabilities import capabilities
from quantmesh_infer.control.parts import NodePart, node_of
from quantmesh_infer.control.replica import Replica
from quantmesh_infer.control.scaling_policy import History
from quantmesh_infer.worker.process import WorkerSlot
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import DeployOptions, ModelOptions
from quantmesh_protos.v1.loader_pb2 import AdapterSource, Loaded, LoadedAdapter, LoadRequest

logger = logging.getLogger(__name__)

# `record` writes every other field as it is, under the field's name.
_NOT_SAVED_AS_IS = ("options", "adapters", "text", "replicas", "history", "last_gpu_slots", "calibration_lock")


@dataclass(eq=False)
class Adapter:
    """One version of a LoRA adapter, under one name."""

    name: str
    path: str
    model_root: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # Requests can name it while this is true. Workers get it a little earlier, and keep it a little longer.
    is_served: bool = False
    version: str = ""
    revision: str = ""
    # These are the folders of its entries, by the key of their `NodePart`.
    entries: dict[str, str] = field(default_factory=dict)
    # This is its `LoadedAdapter.text`, if it brings a template or tokens of its own.
    text: dict[str, Any] = field(default_factory=dict)
    # This says why it could not be loaded again. It then keeps its name, but no worker is given it.
    problem: str = ""

    def unloaded_copy(self) -> "Adapter":
        """Returns the same version of it, with a new id and no entries yet."""
        return Adapter(self.name, self.path, self.model_root, version=self.version, revision=self.revision)


@dataclass(eq=False)
class Deployment:
    options: DeployOptions
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    # These are the options as the user gave them, with any later `scale`. In `options`, the device has been chosen.
    asked: dict[str, Any] = field(default_factory=dict)
    # If this is set, every local file that the deployment reads must be inside that folder.
    model_root: str = ""

    # The first load settles the fields of this group. Every later load, on any node, must find the same version.
    version: str = ""
    # This is the commit of a Hub model.
    revision: str = ""
    # These include any budget that the first node chose.
    quant_kwargs: dict[str, Any] | None = None
    file_versions: dict[str, str] = field(default_factory=dict)
    # If this is true, the workers read the checkpoint itself, so each start needs a load to check it.
    passed_through: bool = False
    # This is a serialized `TextSpec`, until `text_store.py` has taken it. Gateways ask for it by its digest, `text_id`.
    text: bytes = b""
    text_id: str = ""
    capabilities: list[str] = field(default_factory=list)
    # If the version covers only a sample of the weights, this has the checksums of each part's content.
    checksums: dict[str, list[int]] = field(default_factory=dict)
    # This is a `WeightSummary`, as JSON.
    weights: dict[str, Any] = field(default_factory=dict)

    # These are the folders of its entries, by the key of their `NodePart`. With them, a restart needs neither a loader
    # nor the checkpoint.
    entries: dict[str, str] = field(default_factory=dict)
    draft_entries: dict[str, str] = field(default_factory=dict)
    adapters: list[Adapter] = field(default_factory=list)

    vocab_size: int = 0
    # The gateways admit requests up to this length.
    max_model_len: int = 0
    # This counts the restarts of all the replicas that it has ever had.
    restarts: int = 0
    wakes: int = 0
    # This is true once it has taken over its model's name.
    is_serving: bool = False
    # This says why the replicas that were last removed could not start.
    last_problem: str = ""

    replicas: list[Replica] = field(default_factory=list)
    history: History = field(default_factory=lambda: History(time.monotonic()))
    # A replica last started in these slots, so the next one is likely to.
    last_gpu_slots: list[WorkerSlot] = field(default_factory=list)
    calibration_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @classmethod
    def restore(cls, record: dict[str, Any]) -> Self:
        values: dict[str, Any] = dict(record)
        values["options"] = DeployOptions(**record["options"])
        values["adapters"] = [Adapter(**adapter) for adapter in record["adapters"]]
        return cls(**values)

    def record(self) -> dict[str, Any]:
        """Describes it for Ray's store, without its replicas."""
        names = [attribute.name for attribute in fields(self) if attribute.name not in _NOT_SAVED_AS_IS]
        record = {name: getattr(self, name) for name in names}
        record["options"] = self.options.model_dump()
        record["adapters"] = [asdict(adapter) for adapter in self.served_adapters.values()]
        return record

    @property
    def statistics_digest(self) -> str:
        """The digest of the calibration statistics, or "" if the model was not calibrated."""
        return self.version.partition("+")[2]

    @property
    def is_asleep(self) -> bool:
        return self.options.may_sleep and not self.replicas

    @property
    def is_growing(self) -> bool:
        """Whether a caller is waiting for new replicas."""
        return any(replica.has_caller for replica in self.replicas)

    @property
    def uses_gpu(self) -> bool:
        return self.options.device == "cuda"

    @property
    def compiles(self) -> bool:
        """Whether its workers may pause for minutes to compile, as they do on a GPU and in vLLM."""
        return self.uses_gpu or self.options.engine == "vllm"

    @property
    def served_adapters(self) -> dict[str, Adapter]:
        return {adapter.name: adapter for adapter in self.adapters if adapter.is_served}

    @property
    def further_names(self) -> list[str]:
        """Its aliases, and the names of its adapters."""
        return [*self.options.aliases, *self.served_adapters]

    def drop_alias(self, alias: str) -> None:
        names = [name for name in self.options.names if name != alias]
        change = {"served_model_name": names if len(names) > 1 else names[0]}
        self.options = self.options.model_copy(update=change)
        self.asked |= change

    @property
    def usable_adapters(self) -> list[Adapter]:
        """The adapters that its workers should hold."""
        return [adapter for adapter in self.adapters if not adapter.problem]

    def model_options(self) -> ModelOptions:
        """Returns the options for a loader or a worker, with what the first load has settled."""
        settled = {"revision": self.revision, "quant_kwargs": self.quant_kwargs}
        return self.options.for_model().model_copy(update={name: value for name, value in settled.items() if value})

    def any_part(self) -> NodePart | None:
        """Returns a part of one of its running replicas."""
        return next((replica.parts()[0] for replica in self.replicas if replica.started), None)

    def entries_on(self, node_id: str) -> list[str]:
        """Lists the folders of its entries in a node's store, with those of the adapters that requests can name."""
        holders = [self.entries, self.draft_entries, *(adapter.entries for adapter in self.served_adapters.values())]
        return [path for entries in holders for key, path in entries.items() if path and node_of(key) == node_id]

    def stored_keys(self, node_id: str) -> list[str]:
        """Lists the keys of the parts that a node has."""
        return [key for key in self.entries if node_of(key) == node_id]

    def is_loaded(self, part: NodePart) -> bool:
        return part.key in self.entries and all(part.key in adapter.entries for adapter in self.usable_adapters)

    def forget_entries(self, parts: Iterable[NodePart]) -> None:
        """Makes the next start of those parts ask the loader again."""
        for part in parts:
            self.entries.pop(part.key, None)
            for adapter in self.adapters:
                adapter.entries.pop(part.key, None)

    def load_request(self, part: NodePart, adapters: Sequence[Adapter]) -> LoadRequest:
        sources = [
            AdapterSource(
                path=adapter.path,
                version=adapter.version,
                revision=adapter.revision,
                model_root=adapter.model_root,
                # An adapter that has been loaded before must not keep its base from starting.
                may_fail=bool(adapter.version),
            )
            for adapter in adapters
        ]
        options = self.model_options().model_dump_json()
        return LoadRequest(
            options=options, model_root=self.model_root, version=self.version, adapters=sources, part=part.to_message()
        )

    def accept_load(self, part: NodePart, loaded: Loaded, adapters: Sequence[Adapter]) -> None:
        """Records the answer to `load_request`. It refuses files that differ from those of the first load."""
        if not self.version:
            self._settle(loaded)
        checksums = list(loaded.checksums)
        if loaded.version != self.version or checksums != self.checksums.setdefault(part.content, checksums):
            raise QuantmeshError(
                f"{self.options.model} is not the same on every node, or changed while it was being deployed; "
                "give every node the same files, and deploy it again"
            )
        self.entries[part.key] = loaded.path
        self.draft_entries[part.key] = loaded.draft_path
        for adapter, loaded_adapter in zip(adapters, loaded.adapters, strict=True):
            if loaded_adapter.problem:
                self._fail_adapter(adapter, loaded_adapter.problem)
            else:
                _accept_adapter(adapter, part, loaded_adapter)

    def _settle(self, loaded: Loaded) -> None:
        self.version = loaded.version
        self.revision = loaded.revision
        self.file_versions = dict(loaded.file_versions)
        self.passed_through = loaded.passed_through
        self.quant_kwargs = json.loads(loaded.quant_kwargs)
        self.weights = MessageToDict(loaded.weights)
        self.text = loaded.text.SerializeToString(deterministic=True)
        self.text_id = hashlib.sha256(self.text).hexdigest()
        self.capabilities = capabilities(loaded.text)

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


def _accept_adapter(adapter: Adapter, part: NodePart, loaded: LoadedAdapter) -> None:
    if adapter.version not in ("", loaded.version):
        raise QuantmeshError(f"{adapter.path} is not the same on every node; give every node the same files")
    adapter.version = loaded.version
    adapter.revision = loaded.revision
    adapter.entries[part.key] = loaded.path
    adapter.text = MessageToDict(loaded.text, preserving_proto_field_name=True)
