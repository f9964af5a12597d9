"""Spans and metrics for OpenTelemetry: `SemanticCache(on_event=OpenTelemetry())`."""

import time

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ImportError('This needs OpenTelemetry: pip install "safe-semcache[otel]"') from error

from semcache_core.types import Event

_SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1]
_DISTANCES = [0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.45, 0.7, 1]
_ON_SPANS = """outcome reason scope intent arm entry_id age distances stored not_stored_because
    tokens_saved cost_saved""".split()


class OpenTelemetry:
    """Uses the global providers unless others are given."""

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("semcache", tracer_provider=tracer_provider)
        meter = metrics.get_meter("semcache", meter_provider=meter_provider)
        self._requests, self._audits, self._alerts, self._tokens, self._cost = (
            meter.create_counter(f"semcache.{name}")
            for name in ("requests", "audits", "alerts", "saved.tokens", "saved.cost")
        )
        self._duration = meter.create_histogram(
            "semcache.lookup.duration", "s", explicit_bucket_boundaries_advisory=_SECONDS
        )
        self._distance = meter.create_histogram(
            "semcache.distance", explicit_bucket_boundaries_advisory=_DISTANCES
        )

    def __call__(self, event: Event) -> None:
        self._span(event)
        # Few values each: a scope or a reason would make a series for every tenant or fault.
        labels = {"outcome": event.outcome, "intent": event.intent or "", "arm": event.arm or ""}
        self._requests.add(1, labels)
        self._duration.record(event.seconds, labels)
        self._tokens.add(event.tokens_saved, labels)
        self._cost.add(max(0.0, event.cost_saved or 0), labels)
        for distance in event.distances[:1]:
            self._distance.record(distance, labels)
        for verdict in event.audits:
            self._audits.add(1, {"verdict": verdict})
        for alert in event.alerts:
            self._alerts.add(1, {"kind": alert.kind})

    def _span(self, event: Event) -> None:
        values = {f"semcache.{name}": getattr(event, name) for name in _ON_SPANS}
        values |= {"openinference.span.kind": "CHAIN", "input.value": event.question}  # for Phoenix
        start = time.time_ns() - int(event.seconds_in_all * 1e9)
        attributes = {key: value for key, value in values.items() if value is not None}
        span = self._tracer.start_span("semcache.lookup", attributes=attributes, start_time=start)
        for alert in event.alerts:
            span.add_event("semcache.alert", {"kind": alert.kind, "message": alert.message})
        span.end(start + int(event.seconds * 1e9))
