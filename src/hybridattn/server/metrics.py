"""Prometheus metrics: the engine's statistics, and what only the server sees."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from hybridattn.engine import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_GAUGES = {
    "waiting": "Answers that wait for their turn.",
    "running": "Answers that the engine is working on.",
    "held_pages": "Cache pages that running answers hold.",
    "evictable_pages": "Cache pages that are kept for later prompts.",
    "free_pages": "Cache pages that hold nothing.",
    "checkpoints": "Recurrent states that are kept for later prompts.",
}
_TOTALS = {
    "prompt_tokens": "Tokens of prompts.",
    "reused_tokens": "Tokens of prompts that were found in the cache.",
    "generated_tokens": "Tokens of answers.",
    "drafted_tokens": "Tokens that prompt lookup guessed.",
    "accepted_tokens": "Guessed tokens that were right.",
    "preemptions": "Times that an answer gave up its pages to another.",
    "failed_steps": "Steps of the engine that raised an error.",
    "steps": "Steps of the engine.",
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.responses = Counter(
            "hybridattn_responses", "HTTP responses.", ["status"], registry=self.registry
        )
        self.first_token = self._seconds("first_token", "From a request's arrival to its first token.")
        self.whole_reply = self._seconds("reply", "From a request's arrival to its last token.")

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        for family, meanings in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _TOTALS):
            for name, meaning in meanings.items():
                yield family(f"hybridattn_{name}", meaning, value=getattr(stats, name))

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"hybridattn_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)
