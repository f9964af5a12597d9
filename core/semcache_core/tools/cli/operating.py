"""While it runs: look at a store, and change it."""

import textwrap
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from semcache_core.cache import SemanticCache
from semcache_core.display import printable
from semcache_core.tools.cli import common
from semcache_core.tools.cli.common import operations, show
from semcache_core.tools.reports.text import table
from semcache_core.tools.review import review
from semcache_core.tools.warming import warm

_on_a_store = common.together(common.store_options, common.json_option)
_scope = click.option(
    "--scope",
    "names",
    multiple=True,
    metavar="NAME=VALUE",
    callback=common.assignments,
    help="A scope name. May be repeated.",
)
_conditions = common.together(
    *(
        click.option(f"--{name}", help=f"Only entries of this {name}.")
        for name in ("source", "intent", "topic", "tenant", "user")
    ),
    click.option("--asked-by", help="Only what this person asked."),
    click.option("--entry-id", help="Only this entry."),
    _scope,
)
_intent = click.option("--intent", help="Only this intent.")


def _given(names: dict[str, str], conditions: dict[str, str | None]) -> dict[str, Any]:
    return names | {name: value for name, value in conditions.items() if value is not None}


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(" ", "seconds")


@click.command("stats")
@click.option("--reset", is_flag=True, help="Print the figures, then start them afresh.")
@common.cost_options
@common.report_option
@_on_a_store
def stats_command(
    store: str, namespace: str | None, reset: bool, report: Path | None, as_json: bool, **costs: Any
) -> None:
    """Hit rate, false-hit rate and savings, for every process on the store."""
    cache = operations(store, namespace)
    result = cache.report(common.costs_from(**costs))
    figures = {name: value for name, value in result.json().items() if name != "worst"}  # no text
    show(figures if as_json else result, as_json)
    if report:
        result.save_report(report)
    if reset:
        cache.reset_stats()


@click.command("list")
@click.option(
    "--limit",
    type=click.IntRange(1, 10_000),
    default=50,
    show_default=True,
    help="At most so many.",
)
@_conditions
@_on_a_store
def list_command(
    store: str,
    namespace: str | None,
    as_json: bool,
    limit: int,
    names: dict[str, str],
    **conditions: Any,
) -> None:
    """List entries."""
    entries = operations(store, namespace).entries(limit, **_given(names, conditions))
    rows = [
        (
            e.id,
            _time(e.created_at),
            e.names.get("tenant", ""),
            textwrap.shorten(e.question[:500], 60),
        )
        for e in entries
    ]
    show(
        entries,
        as_json,
        table(rows, ("id", "stored", "tenant", "question")) if rows else "No entries.",
    )


@click.command("show")
@click.argument("entry_id")
@_on_a_store
def show_command(entry_id: str, store: str, namespace: str | None, as_json: bool) -> None:
    """Show one entry."""
    if not (found := operations(store, namespace).entries(1, entry_id=entry_id)):
        raise click.ClickException(
            f"No entry has the id {printable(entry_id)}. It may have expired."
        )
    entry = found[0]
    fields = entry.model_dump(exclude={"answer", "key", "space"})
    fields |= {"created_at": _time(entry.created_at), "expires_at": _time(entry.expires_at)}
    show(entry, as_json, table(list(fields.items())))


@click.command("invalidate")
@click.option("--all", "everything", is_flag=True, help="Remove every entry.")
@_conditions
@_on_a_store
def invalidate_command(
    store: str,
    namespace: str | None,
    as_json: bool,
    everything: bool,
    names: dict[str, str],
    **conditions: Any,
) -> None:
    """Remove the entries that meet all the conditions."""
    if everything == bool(given := _given(names, conditions)):
        raise click.UsageError("Give conditions, such as --source doc:1, or else --all.")
    cache = operations(store, namespace)
    removed = cache.clear() if everything else cache.invalidate(**given)
    show({"removed": removed}, as_json, f"Entries removed: {removed:,}")


def _switch(name: str, help_: str) -> click.Command:
    @click.command(name, help=help_)
    @_intent
    @_on_a_store
    def command(store: str, namespace: str | None, as_json: bool, intent: str | None) -> None:
        cache = operations(store, namespace)
        getattr(cache, name)(intent=intent)
        if intent and intent not in (seen := cache.stats().by["intent"]):
            known = printable(", ".join(seen) or "none")
            click.echo(f"No request has had that intent yet. Seen so far: {known}.", err=True)
        off = cache.disabled()
        state = (
            "Disabled."
            if "*" in off
            else f"Enabled, except for: {', '.join(off)}."
            if off
            else "Enabled."
        )
        show({"disabled": off}, as_json, printable(state))

    return command


@click.command("warm")
@click.argument("file", type=common.FILE)
@click.option("--top", type=click.IntRange(1), help="Only so many of the most frequent questions.")
@click.option(
    "--ttl",
    type=click.FloatRange(0, min_open=True),
    default=3600,
    show_default=True,
    help="Seconds.",
)
@_scope
@common.policy_options
@_on_a_store
def warm_command(
    file: Path,
    top: int | None,
    ttl: float,
    names: dict[str, Any],
    store: str,
    namespace: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Publish approved answers to the public layer.

    FILE has the columns question and answer, and optionally source. A row is for everyone, unless
    --scope or its own tenant, user, locale, language or plan narrows that.
    """
    with SemanticCache(store, namespace=namespace, **common.cache_options(**options)) as cache:
        result = warm(cache, file, top=top, ttl=ttl, **names)
    show(result, as_json)
    if result.refused:
        raise click.exceptions.Exit(1)


@click.command("review")
@click.option(
    "--labels",
    type=common.Output(),
    metavar="FILE",
    default="labels.jsonl",
    show_default=True,
    help="Added to, for `calibrate`.",
)
@click.option(
    "--limit", type=click.IntRange(1), default=20, show_default=True, help="Of each kind."
)
@_on_a_store
def review_command(
    labels: Path, limit: int, store: str, namespace: str | None, as_json: bool
) -> None:
    """Label sampled matches, then near misses. A wrong match is never served again."""
    show(review(operations(store, namespace), labels, limit=limit), as_json)


COMMANDS = [
    *(stats_command, list_command, show_command, invalidate_command, warm_command, review_command),
    _switch("disable", "The kill switch: stop serving and storing, in every process."),
    _switch("enable", "Undo `disable`."),
]
