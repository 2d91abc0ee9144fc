"""Prometheus metrics: what this gateway has seen, and what the workers and the controller say when it is scraped."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass

import grpc
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from quantmesh_gateway.routing.access_log import Record
from quantmesh_gateway.routing.router import Model, Router
from quantmesh_protos.v1.controller_pb2 import Stats
from quantmesh_protos.v1.worker_pb2 import Load

_SECONDS = tuple(step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5))
_ASK_SECONDS = 2


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["model"], "quantmesh", registry=registry, buckets=_SECONDS)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model", *labels], "quantmesh", registry=registry)

        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.between_tokens = histogram("inter_token_latency_seconds", "Between two tokens of an output.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were read.")
        self.cached_tokens = counter("prefix_cache_hits", "Prompt tokens that came from the prefix cache.")
        self.output_tokens = counter("generation_tokens", "Tokens that were generated.")
        self._requests = counter("requests", "Requests that have ended, by HTTP status.", "route", "status")
        self._by_model = (
            self.first_token,
            self.between_tokens,
            self.prompt_tokens,
            self.cached_tokens,
            self.output_tokens,
        )
        self._models: set[str] = set()  # that have series

    def meter(self, record: Record, prompt_tokens: int) -> "Meter":
        self._models.add(record.model)
        return Meter(self, record, prompt_tokens)

    def count_prompt(self, record: Record, tokens: int) -> None:
        self._models.add(record.model)
        self.prompt_tokens.labels(record.model).inc(tokens)
        record.prompt_tokens += tokens

    def finish(self, record: Record) -> None:
        self._requests.labels(record.model, record.route, record.status).inc()
        self._models.add(record.model)
        record.write()

    def keep_only(self, names: Iterable[str]) -> None:
        """Drops the series of models that are no longer deployed."""
        kept = {"", *names}
        for name in self._models - kept:
            for family in (*self._by_model, self._requests):
                family.remove_by_labels({"model": name})
        self._models = kept

    def total(self, counter: str, models: Iterable[str]) -> float:
        """Sums one of this gateway's counters over some models."""
        name = f"quantmesh_{counter}_total"
        return sum(self._registry.get_sample_value(name, {"model": model}) or 0 for model in models)

    async def scrape(self, router: Router, open_outputs: int) -> bytes:
        models = router.models
        loads, stats = await ask_mesh(router, models)
        names = [model.name for model in router.offered]
        self.keep_only(names)
        for family in self._by_model:
            for name in names:
                family.labels(name)  # a series exists before its first event
        survey = _Survey(models, loads, stats or Stats(), open_outputs)  # A silent controller's series are left out.
        return generate_latest(self._registry) + generate_latest(survey)


class Meter:
    """Counts one output's tokens."""

    def __init__(self, metrics: Metrics, record: Record, prompt_tokens: int) -> None:
        self._metrics, self._record, self._prompt_tokens = metrics, record, prompt_tokens
        self._tokens = metrics.output_tokens.labels(record.model)
        self._between = metrics.between_tokens.labels(record.model)
        self._last = 0.0

    def token(self, cached_tokens: int) -> None:
        now, metrics, record = time.monotonic(), self._metrics, self._record
        if self._last:
            self._between.observe(now - self._last)
        else:
            metrics.first_token.labels(record.model).observe(now - record.began)
            metrics.count_prompt(record, self._prompt_tokens)
            metrics.cached_tokens.labels(record.model).inc(cached_tokens)
        self._last = now
        self._tokens.inc()
        record.output_tokens += 1


async def ask_mesh(router: Router, models: list[Model]) -> tuple[dict[str, list[Load]], Stats | None]:
    """Asks each model's workers for their loads, and the controller for its stats, which it may not give."""
    loads, stats = await asyncio.gather(asyncio.gather(*map(_loads, models)), _stats(router))
    return {model.name: each for model, each in zip(models, loads, strict=True)}, stats


async def _stats(router: Router) -> Stats | None:
    if router.controller is None:  # The mesh is still starting.
        return None
    try:
        return await router.ask_stats(_ASK_SECONDS)
    except grpc.RpcError:
        return None


async def _loads(model: Model) -> list[Load]:
    return [load for load in await asyncio.gather(*(each.ask_load(_ASK_SECONDS) for each in model.replicas)) if load]


@dataclass(frozen=True)
class _Survey:
    models: list[Model]
    loads: dict[str, list[Load]]
    stats: Stats
    open_outputs: int

    def collect(self) -> Iterable[Metric]:
        def total(field: str) -> dict[str, float]:
            return {name: sum(getattr(load, field) for load in loads) for name, loads in self.loads.items()}

        used, pages, ready = total("used_pages"), total("total_pages"), {k: len(v) for k, v in self.loads.items()}
        wanted = {model.name: model.route.wanted for model in self.models}
        adapters = {model.name: len(model.route.adapters) for model in self.models}
        asleep = {model.name: int(model.is_asleep) for model in self.models}
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, label, values in (
            (gauge, "num_requests_running", "Outputs that the workers are computing.", "model", total("running")),
            (gauge, "num_requests_waiting", "Outputs in the workers' queues.", "model", total("waiting")),
            (gauge, "kv_cache_usage_ratio", "The share in use.", "model", {k: used[k] / (pages[k] or 1) for k in used}),
            (gauge, "replicas_ready", "Replicas that answer.", "model", ready),
            (gauge, "replicas_wanted", "Replicas that there should be.", "model", wanted),
            (gauge, "model_asleep", "1 while a request would wake the model.", "model", asleep),
            (counter, "model_wakes", "Times that the model was woken.", "model", self.stats.wakes),
            (gauge, "adapters", "Adapters that requests can name.", "model", adapters),
            (gauge, "store_bytes", "The size of the shard store.", "node", self.stats.store_bytes),
            (counter, "preemptions", "Outputs that gave up their KV cache.", "model", total("preemptions")),
            (counter, "spec_decode_num_draft_tokens", "Tokens guessed ahead.", "model", total("draft_tokens")),
            (counter, "spec_decode_num_accepted_tokens", "Guesses that were right.", "model", total("accepted_tokens")),
            (counter, "replica_restarts", "Replicas that were lost and rebuilt.", "model", self.stats.restarts),
        ):
            family = kind(f"quantmesh_{name}", meaning, labels=[label])
            for key, value in values.items():
                family.add_metric([key], value)
            yield family
        yield gauge("quantmesh_queue_length", "Outputs that this gateway has open.", self.open_outputs)
