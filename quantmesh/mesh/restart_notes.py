"""Tells the operator which models `serve` would not start again, since they were deployed while it ran."""

import contextlib
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from quantmesh.mesh.admin import MeshAdmin
from quantmesh.mesh.apply import is_same_model
from quantmesh.mesh.mesh_file import open_mesh_file
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import DeployOptions

if TYPE_CHECKING:
    from quantmesh_gateway.routing.router import Router

logger = logging.getLogger(__name__)


class RestartNotes:
    def __init__(
        self, mesh: MeshAdmin, router: "Router", wanted: Callable[[], Sequence[DeployOptions]], mesh_file: Path | None
    ) -> None:
        self._mesh = mesh
        self._router = router
        self._wanted = wanted
        self._mesh_file = mesh_file
        self._seen = self._served()
        self._unsaved: list[str] = []

    async def watch(self) -> None:
        while True:
            await self._router.until(lambda: self._served() != self._seen)
            self._seen = self._served()
            with contextlib.suppress(QuantmeshError):
                before = self._unsaved
                self._unsaved = await self._find_unsaved()
                if set(self._unsaved) - set(before):
                    logger.warning("A restart would forget %s; status --mesh-file saves that", ", ".join(self._unsaved))

    def log_all(self) -> None:
        if self._unsaved:
            logger.warning("The next start will not have %s, unless its mesh file does", ", ".join(self._unsaved))

    def _served(self) -> set[tuple[str, str, str]]:
        return {(model.name, model.route.deployment, model.adapter_id) for model in self._router.offered}

    async def _find_unsaved(self) -> list[str]:
        saved = {model.name: model for model in self._saved_models()}
        unsaved = []
        for running in (await self._mesh.status()).models:
            model = saved.get(running.name)
            if running.options and not (model and is_same_model(json.loads(running.options), model)):
                unsaved.append(repr(running.name))
            saved_adapters = (model and model.lora_modules) or {}
            unsaved += [f"the adapter {name!r}" for name in sorted(running.adapters) if name not in saved_adapters]
        return unsaved

    def _saved_models(self) -> Sequence[DeployOptions]:
        """Reads the mesh file again, since `apply` may have brought its new models."""
        if self._mesh_file and self._mesh_file.is_file() and self._mesh_file != Path("/dev/stdin"):
            with contextlib.suppress(QuantmeshError):
                return open_mesh_file(self._mesh_file, {}).models
        return self._wanted()
