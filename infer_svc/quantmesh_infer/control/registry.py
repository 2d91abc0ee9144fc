"""Knows which deployment has which name. Models and adapters share their names, since a request may give either."""

import asyncio
import weakref
from collections.abc import Collection

from quantmesh_infer.control.deployment import Deployment
from quantmesh_infer.control.failures import FailedDeploys
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError


class ModelRegistry:
    def __init__(self) -> None:
        self.serving: dict[str, Deployment] = {}
        # Each of these takes over its name once all of its replicas are ready.
        self.pending: dict[str, Deployment] = {}
        self.failures = FailedDeploys()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def lock(self, model: str) -> asyncio.Lock:
        """Returns the lock that any change to that model or to its adapters holds."""
        return self._locks.setdefault(model, asyncio.Lock())

    def deployments(self) -> list[Deployment]:
        return [*self.serving.values(), *self.pending.values()]

    def find(self, model: str) -> Deployment:
        if model not in self.serving:
            deployed = ", ".join(self.serving) or "none"
            raise NotFoundError(f"the model {model!r:.200} is not deployed; these are: {deployed}")
        return self.serving[model]

    def first_name(self, name: str) -> str:
        """Gives the name under which a model is kept, for any of its names."""
        return next((first for first, served in self.serving.items() if name in served.options.aliases), name)

    def is_in_use(self, name: str) -> bool:
        return any(name in (deployment.options.name, *deployment.further_names) for deployment in self.deployments())

    def check_names(self, model: str, further_names: Collection[str], take_names: bool) -> None:
        """Refuses names for a model, its aliases and its adapters that are already taken.

        With `take_names`, the aliases and adapters of other served models give way. Those of a deploy under way never
        do.
        """
        taken = set()
        for deployment in self.deployments():
            if deployment.options.name != model:
                taken.add(deployment.options.name)
                if not take_names or deployment in self.pending.values():
                    taken.update(deployment.further_names)
        for name in (model, *further_names):
            if name in taken:
                raise InvalidArgumentError(f"the name {name!r:.200} is taken by a model or by another model's adapter")
            taken.add(name)
