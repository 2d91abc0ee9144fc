"""Prometheus metrics: what this gateway has seen, and what the workers and the controller say when it is scraped."""

import asyncio
import functools
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import grpc
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from quantmesh_gateway.routing.access_log import RequestRecord
from quantmesh_gateway.routing.router import Model, Router
from quantmesh_protos.v1.controller_pb2 import Stats
from quantmesh_protos.v1.worker_pb2 import Load

_LATENCY_BUCKETS = tuple(step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5))
_ASK_SECONDS = 2


class Metrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        ProcessCollector(registry=registry)

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(name, description, ["model"], "quantmesh", registry=registry, buckets=_LATENCY_BUCKETS)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, ["model", *labels], "quantmesh", registry=registry)

        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.between_tokens = histogram("inter_token_latency_seconds", "Between two tokens of an output.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were read.")
        self.cached_tokens = counter("prefix_cache_hits", "Prompt tokens that came from the prefix cache.")
        self.output_tokens = counter("generation_tokens", "Tokens that were generated.")
        self._requests = counter("requests", "Requests that have ended, by HTTP status.", "route", "status")

        def key_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"key_{name}", description, ["key", *labels], "quantmesh", registry=registry)

        self._key_requests = key_counter("requests", "Requests that have ended, by API key.", "status")
        self._key_prompt_tokens = key_counter("prompt_tokens", "Their prompts' tokens.")
        self._key_output_tokens = key_counter("generation_tokens", "Their outputs' tokens.")
        self._by_model = (
            self.first_token,
            self.between_tokens,
            self.prompt_tokens,
            self.cached_tokens,
            self.output_tokens,
        )
        self._models_with_series: set[str] = set()

    def meter(self, record: RequestRecord, prompt_tokens: int) -> "OutputMeter":
        self._models_with_series.add(record.model)
        return OutputMeter(self, record, prompt_tokens)

    def count_prompt(self, record: RequestRecord, tokens: int) -> None:
        self._models_with_series.add(record.model)
        self.prompt_tokens.labels(record.model).inc(tokens)
        record.prompt_tokens += tokens

    def finish(self, record: RequestRecord) -> None:
        self._requests.labels(record.model, record.route, record.status).inc()
        self._models_with_series.add(record.model)
        if record.key_label:
            self._key_requests.labels(record.key_label, record.status).inc()
            self._key_prompt_tokens.labels(record.key_label).inc(record.prompt_tokens)
            self._key_output_tokens.labels(record.key_label).inc(record.output_tokens)
        record.write()

    def keep_only(self, names: Iterable[str]) -> None:
        """Drops the series of models that are no longer deployed."""
        kept = {"", *names}
        for name in self._models_with_series - kept:
            for family in (*self._by_model, self._requests):
                family.remove_by_labels({"model": name})
        self._models_with_series = kept

    def total(self, counter: str, models: Iterable[str]) -> float:
        """Sums one of this gateway's counters over some models."""
        name = f"quantmesh_{counter}_total"
        return sum(self._registry.get_sample_value(name, {"model": model}) or 0 for model in models)

    async def scrape(self, router: Router, open_outputs: int) -> bytes:
        models = router.models
        loads, stats = await ask_mesh(router, models)
        names = [model.name for model in router.offered]
        self.keep_only(names)
        # Naming a series creates it, so that it exists before its first event.
        for family in self._by_model:
            for name in names:
                family.labels(name)
        # If the controller does not answer, its series are left out.
        mesh = _MeshCollector(models, loads, stats or Stats(), open_outputs)
        return generate_latest(self._registry) + generate_latest(mesh)


class OutputMeter:
    """Counts one output's tokens."""

    def __init__(self, metrics: Metrics, record: RequestRecord, prompt_tokens: int) -> None:
        self._metrics = metrics
        self._record = record
        self._prompt_tokens = prompt_tokens
        self._output_tokens = metrics.output_tokens.labels(record.model)
        self._between_tokens = metrics.between_tokens.labels(record.model)
        self._last_token_time = 0.0

    def count_token(self, cached_tokens: int) -> None:
        now = time.monotonic()
        metrics = self._metrics
        record = self._record
        if self._last_token_time:
            self._between_tokens.observe(now - self._last_token_time)
        else:
            metrics.first_token.labels(record.model).observe(now - record.began)
            metrics.count_prompt(record, self._prompt_tokens)
            metrics.cached_tokens.labels(record.model).inc(cached_tokens)
            record.cached_tokens += cached_tokens
            if record.first_token_seconds is None:
                record.first_token_seconds = now - record.began
        self._last_token_time = now
        self._output_tokens.inc()
        record.output_tokens += 1


async def ask_mesh(router: Router, models: list[Model]) -> tuple[dict[str, list[Load]], Stats | None]:
    """Asks each model's workers for their loads, and the controller for its stats, which it may not give."""
    asking_workers = asyncio.gather(*map(_ask_loads, models))
    loads, stats = await asyncio.gather(asking_workers, _ask_stats(router))
    names = [model.name for model in models]
    return dict(zip(names, loads, strict=True)), stats


async def _ask_stats(router: Router) -> Stats | None:
    # There is no controller while the mesh is starting.
    if router.controller is None:
        return None
    try:
        return await router.ask_stats(_ASK_SECONDS)
    except grpc.RpcError:
        return None


async def _ask_loads(model: Model) -> list[Load]:
    """Gives the loads of those replicas that answer in time."""
    loads = await asyncio.gather(*(replica.ask_load(_ASK_SECONDS) for replica in model.replicas))
    return [load for load in loads if load]


@dataclass(frozen=True)
class _MeshCollector:
    """Presents what the workers and the controller have said for one scrape."""

    models: list[Model]
    loads: dict[str, list[Load]]
    stats: Stats
    open_outputs: int

    def collect(self) -> Iterable[Metric]:
        used_pages = self._total("used_pages")
        total_pages = self._total("total_pages")
        cache_usage = {name: used_pages[name] / (total_pages[name] or 1) for name in used_pages}
        ready = {name: len(loads) for name, loads in self.loads.items()}
        wanted = {model.name: model.route.wanted for model in self.models}
        adapters = {model.name: len(model.route.adapters) for model in self.models}
        asleep = {model.name: int(model.is_asleep) for model in self.models}

        yield _gauge("num_requests_running", "Outputs that the workers are computing.", self._total("running"))
        yield _gauge("num_requests_waiting", "Outputs in the workers' queues.", self._total("waiting"))
        yield _gauge("kv_cache_usage_ratio", "The share in use.", cache_usage)
        yield _gauge("replicas_ready", "Replicas that answer.", ready)
        yield _gauge("replicas_wanted", "Replicas that there should be.", wanted)
        yield _gauge("model_asleep", "1 while a request would wake the model.", asleep)
        yield _counter("model_wakes", "Times that the model was woken.", self.stats.wakes)
        yield _gauge("adapters", "Adapters that requests can name.", adapters)
        yield _gauge("store_bytes", "The size of the shard store.", self.stats.store_bytes, label="node")
        yield _gauge("prefix_cache_bytes", "The stored prefix cache.", self.stats.prefix_cache_bytes, label="node")
        yield _counter("prefix_cache_restored", "Prompt tokens read from the store.", self._total("restored_tokens"))
        yield _counter("preemptions", "Outputs that gave up their KV cache.", self._total("preemptions"))
        yield _counter("spec_decode_num_draft_tokens", "Tokens guessed ahead.", self._total("draft_tokens"))
        yield _counter("spec_decode_num_accepted_tokens", "Guesses that were right.", self._total("accepted_tokens"))
        yield _counter("replica_restarts", "Replicas that were lost and rebuilt.", self.stats.restarts)
        yield GaugeMetricFamily("quantmesh_queue_length", "Outputs that this gateway has open.", self.open_outputs)

    def _total(self, field: str) -> dict[str, float]:
        """Sums a field of `Load` over each model's replicas."""
        return {name: sum(getattr(load, field) for load in loads) for name, loads in self.loads.items()}


def _family(
    family_class: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    description: str,
    values: Mapping[str, float],
    label: str = "model",
) -> Metric:
    family = family_class(f"quantmesh_{name}", description, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family


_gauge = functools.partial(_family, GaugeMetricFamily)
_counter = functools.partial(_family, CounterMetricFamily)
