import sqlite3
from contextlib import closing

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from semcache_core import Policy
from semcache_core.otel import OpenTelemetry
from tests.helpers import OTHER, PARAPHRASE, QUESTION


@pytest.fixture
def alerts():
    return []


@pytest.fixture
def watched(make, alerts):
    return lambda **options: make(
        on_event=lambda e: alerts.extend(a.kind for a in e.alerts), **options
    )


def test_spans_and_metrics_reach_the_sdk_without_text(make):
    spans, reader, tracing = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    cache = make(on_event=OpenTelemetry(tracing, MeterProvider([reader])), audit_rate=1)
    with tracing.get_tracer("app").start_as_current_span("request") as parent:
        for question in (QUESTION, PARAPHRASE):
            cache.get_or_call(question, lambda: "Yes.", sources={"doc": 1})
        cache.flush()
        cache.lookup(PARAPHRASE, sources={"doc": 1})
        cache.lookup(QUESTION, sources={"doc": 2})
    ours = spans.get_finished_spans()[1:4]
    assert [span.attributes["semcache.outcome"] for span in ours] == ["miss", "semantic", "miss"]
    assert all(
        s.parent.span_id == parent.context.span_id and s.end_time > s.start_time for s in ours
    )
    assert ours[2].events[0].attributes["kind"] == "stale_source"
    data = reader.get_metrics_data()
    points = {m.name: m.data.data_points for m in data.resource_metrics[0].scope_metrics[0].metrics}
    assert {p.attributes["outcome"]: p.value for p in points["semcache.requests"]} == {
        "miss": 3,
        "semantic": 1,
    }
    assert [(p.attributes["verdict"], p.value) for p in points["semcache.audits"]] == [("right", 1)]
    assert sum(point.count for point in points["semcache.lookup.duration"]) == 4
    assert "two-step" not in data.to_json() + "".join(span.to_json() for span in ours)


def test_a_record_from_another_scope_is_refused_with_an_alert(watched, alerts, on_file):
    cache = watched(**on_file)
    cache.store(QUESTION, "Yes.")
    with closing(sqlite3.connect(on_file["url"], isolation_level=None)) as db:
        db.execute("UPDATE records SET body = json_set(CAST(body AS TEXT), '$.space', 'other')")
    assert not any(cache.lookup(question).hit for question in (QUESTION, PARAPHRASE))
    assert alerts == ["wrong_scope"] and cache.stats().alerts == {"wrong_scope": 1}


def test_a_jump_in_hit_rate_and_a_drift_in_distances(watched, alerts):
    vectors = {"stored": [1, 0], "near": [1, 0.5], "far": [0, 1]}
    cache = watched(
        embedder=vectors.get, verifier=lambda a, b: False, policy=Policy.unscreened(far=0.01)
    )
    cache.store("stored", "Yes.")
    for question, count, expected in [
        ("near", 800, []),
        ("far", 200, ["distance_drift"]),
        ("stored", 200, ["distance_drift", "hit_rate_jump"]),
    ]:
        for _ in range(count):
            cache.lookup(question)
        assert alerts == expected


@pytest.mark.parametrize(("cap", "expected"), [(0.02, ["false_hits"]), (0.5, [])])
def test_a_false_hit_rate_surely_over_its_cap(watched, alerts, cap, expected):
    cache = watched(audit_rate=1, judge=lambda *texts: False, max_false_hits=cap)
    cache.store(QUESTION, "Yes.")
    cache.get_or_call(PARAPHRASE, lambda: "No.")
    cache.flush()
    cache.lookup(OTHER)
    assert alerts == expected
