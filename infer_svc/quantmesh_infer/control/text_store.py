"""Keeps each deployment's tokenizer and chat template, its `TextSpec`, where gateways can get them by an id.

They are in Ray's store, which outlives the controller. So a gateway can ask for those of a sleeping model too.
"""

import hashlib
import json
import zlib

from google.protobuf.json_format import ParseDict

from quantmesh_infer.control.deployment import Adapter, Deployment
from quantmesh_infer.control.ray import records
from quantmesh_protos.adapter_text import with_adapter_text
from quantmesh_protos.v1.model_pb2 import TextSpec


def save(deployment: Deployment) -> None:
    """Moves the text out of the deployment. It is compressed, because a tokenizer is megabytes of JSON."""
    records.put(_key(deployment), zlib.compress(deployment.text, level=1))
    deployment.text = b""


def delete(deployment: Deployment) -> None:
    records.delete(_key(deployment))


def adapter_text_id(deployment: Deployment, adapter: Adapter) -> str:
    """Names the text of an adapter that brings its own. Adapters with the same template get the same id."""
    return hashlib.sha256(json.dumps([deployment.text_id, adapter.text], sort_keys=True).encode()).hexdigest()


def find(deployment: Deployment, text_id: str) -> TextSpec | None:
    """Returns the text of the model or of one of its adapters, if any has that id."""
    if text_id == deployment.text_id:
        return _read(deployment)
    for adapter in deployment.adapters:
        if adapter.text and adapter_text_id(deployment, adapter) == text_id:
            return with_adapter_text(_read(deployment), ParseDict(adapter.text, TextSpec()))
    return None


def _read(deployment: Deployment) -> TextSpec:
    return TextSpec.FromString(zlib.decompress(records.get(_key(deployment)) or b""))


def _key(deployment: Deployment) -> str:
    return f"text/{deployment.id}"
