"""The `semcache` command. Each subcommand calls one Python function, and prints its result."""

import difflib
import json
import os
import pkgutil
import re
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import click
from pydantic_core import to_jsonable_python

from semcache_core import transfer
from semcache_core.cache import SemanticCache
from semcache_core.display import Displayed, printable, require_report_extra, table
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.models.defaults import default_embedder
from semcache_core.matching.models.files import named_folder
from semcache_core.operations import Operations
from semcache_core.policy import load_policy
from semcache_core.policy.options import Policy
from semcache_core.records import Entry
from semcache_core.stats.costs import Costs
from semcache_core.stats.tally import WINDOWS, Window
from semcache_core.stores import open_store
from semcache_core.tools.calibration import calibrate
from semcache_core.tools.installation import doctor, download
from semcache_core.tools.replay import compare, replay
from semcache_core.tools.review import review
from semcache_core.tools.warming import warm
from semcache_core.types import StoreError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Click keeps the last value, so `--source a --source b` would leave a's entries served.
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            single = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if single and times > 1 and not ctx.resilient_parsing:
                ctx.fail(f"Give {option.opts[0]} once, and run the command again for the next.")
        return super().parse_args(ctx, args)


class Commands(click.Group):
    command_class = Command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, StoreError, OSError, ImportError) as error:
            raise click.ClickException(
                "\n".join(map(printable, str(error).splitlines()))
            ) from error


class Output(click.Path):
    """Checked before the long work, not after it."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        path = Path(value)
        if path.is_dir() or not path.parent.is_dir():
            self.fail(f"{path} is a folder, or its folder does not exist.", param, ctx)
        return path


def _age(text: str) -> float:
    # A lone capital M may mean months.
    if age := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?!M\b)([a-zA-Z]+)\s*", text):
        word = age[2].lower()
        for unit, seconds in _SECONDS.items():
            if word in (unit[0], unit[:3], f"{unit[:3]}s", unit, f"{unit}s"):
                return float(age[1]) * seconds
    raise click.BadParameter(f"write 90s, 30m, 2h, 7d or 1w, not {text!r}.")


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def assignments(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    if malformed := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"write NAME=VALUE, not {malformed[0]!r}")
    result = dict(value.split("=", 1) for value in values)
    if len(result) < len(values):
        raise click.BadParameter("give each name once")
    return result


def _needs_report_extra(
    ctx: click.Context, param: click.Parameter, path: Path | None
) -> Path | None:
    if path:
        require_report_extra()
    return path


def _remember(ctx: click.Context, param: click.Parameter, value: object) -> None:
    ctx.meta[f"semcache.{param.name}"] = value


def _shared(name: str) -> Any:
    """The value of an option that most commands have, and so none takes as an argument."""
    return click.get_current_context().meta[f"semcache.{name}"]


_shared_option = partial(click.option, expose_value=False, callback=_remember)
_ttl = partial(
    click.option, "--ttl", type=click.FloatRange(0, min_open=True), default=3600, show_default=True
)
_columns = click.option(
    "--column",
    multiple=True,
    metavar="FIELD=NAME",
    callback=assignments,
    help="Name a column, as in question=body. May be repeated.",
)
json_option = _shared_option("--json", is_flag=True, help="Print JSON.")
report_option = click.option(
    "--report",
    type=Output(),
    metavar="FILE",
    callback=_needs_report_extra,
    help="Write an HTML report.",
)
_store = partial(
    _shared_option,
    "--store",
    "--url",
    envvar="SEMCACHE_URL",
    show_envvar=True,
    metavar="URL",
    help="A file or a Redis URL.",
)
_namespace = _shared_option("--namespace", help="On Redis, the cache's namespace.")
_on_a_store = together(_store(required=True), _namespace, json_option)
policy_options = together(
    click.option("--policy", type=FILE, help="A policy file from `calibrate`."),
    click.option("--unscreened", is_flag=True, help="Take every question as informational."),
    click.option("--embedder", metavar="MODULE:NAME", help="Your own embedder."),
)
cost_options = together(
    click.option("--generation-cost", type=click.FloatRange(0), help="The cost of one model call."),
    click.option("--wrong-cost", type=click.FloatRange(0), help="The cost of one wrong answer."),
    click.option(
        "--lookup-cost", type=click.FloatRange(0), default=0.0, help="The cost of one lookup."
    ),
    click.option(
        "--audit-rate",
        type=click.FloatRange(0),
        default=0.02,
        show_default=True,
        help="For the cost of audits.",
    ),
)


def costs_from(
    generation_cost: float | None, wrong_cost: float | None, lookup_cost: float, audit_rate: float
) -> Costs | None:
    if (generation_cost, wrong_cost, lookup_cost, audit_rate) == (None, None, 0, 0.02):
        return None
    if generation_cost is None or wrong_cost is None:
        raise click.UsageError("Give both --generation-cost and --wrong-cost.")
    return Costs(
        generation=generation_cost,
        wrong_answer=wrong_cost,
        lookup=lookup_cost,
        audit_rate=audit_rate,
    )


def cache_options(policy: Path | None, unscreened: bool, embedder: str | None) -> dict[str, Any]:
    loaded = load_policy(policy) if policy else Policy()
    screened = loaded.screened and not unscreened
    return {
        "policy": replace(loaded, screened=screened),
        "embedder": embedder and imported(embedder),
    }


def imported(name: str) -> Any:
    sys.path.append(os.curdir)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise click.UsageError(
            f"Cannot import {name!r} ({error}). Write it as module:name."
        ) from error


def operations(*, create: bool = False, embedder: Embedder | None = None) -> Operations:
    opened = open_store(_shared("store"), namespace=_shared("namespace"), create=create)
    return click.get_current_context().with_resource(Operations(opened, time.time, embedder))


def show(result: object, text: str | None = None, report: Path | None = None) -> None:
    as_json = _shared("json")
    click.echo(json.dumps(to_jsonable_python(result), indent=2) if as_json else text or str(result))
    if report and isinstance(result, Displayed):
        result.save_report(report)
        click.echo(f"Wrote {report}", err=True)


@click.group(
    "semcache",
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="safe-semcache")
def main() -> None:
    """Find out whether a semantic cache is right and whether it pays, and operate it."""


@main.command("calibrate")
@click.argument("file", type=FILE)
@click.option(
    "--max-traps",
    type=float,
    default=0.01,
    show_default=True,
    help="The share of traps that may be served.",
)
@click.option(
    "--out",
    "--output",
    "-o",
    type=Output(),
    metavar="FILE",
    help="Write the policy, as JSON.",
)
@click.option("--columns", metavar="A,B,SAME", help="The names of your three columns.")
@click.option("--language", help="The language of pairs that name none.")
@click.option(
    "--embedder",
    multiple=True,
    metavar="MODULE:NAME",
    help="Compare this one with the default. May be repeated.",
)
@cost_options
@report_option
@json_option
def calibrate_command(
    file: Path,
    max_traps: float,
    out: Path | None,
    columns: str | None,
    language: str | None,
    embedder: tuple[str, ...],
    report: Path | None,
    **costs: Any,
) -> None:
    """Pick settings from labelled pairs of questions.

    FILE is CSV, TSV or JSON Lines with the columns a, b and same, and optionally intent and
    language. A label is true/false, yes/no, 1/0 or same/related/unrelated.
    """
    _keep(file, out, report)
    result = calibrate(
        file,
        max_traps=max_traps,
        columns=columns.split(",") if columns else None,
        language=language,
        embedders={name: imported(name) for name in embedder},
        costs=costs_from(**costs),
    )
    show(result, report=report)
    if out:
        result.save_policy(out)
    click.echo(
        f"Wrote {out}, for SemanticCache(policy=...)"
        if out
        else "To keep this setting, add --out policy.json",
        err=True,
    )


@main.command("replay")
@click.argument("file", type=FILE)
@_columns
@click.option("--day-first/--month-first", default=None, help="How to read 01/02/2026.")
@click.option("--limit", type=click.IntRange(1), help="Replay only the first so many.")
@_ttl(help="Seconds; it applies if the log has times.")
@policy_options
@cost_options
@report_option
@json_option
def replay_command(
    file: Path,
    column: dict[str, str],
    day_first: bool | None,
    limit: int | None,
    ttl: float,
    policy: Path | None,
    unscreened: bool,
    embedder: str | None,
    report: Path | None,
    **costs: Any,
) -> None:
    """Run a log of past requests through a scratch cache.

    FILE is CSV, TSV or JSON Lines with a column question (or text, or OpenAI-style messages), and
    optionally answer, label (or category), intent, time, tenant, user, model and system. Answers or
    labels reveal wrong hits.
    """
    _keep(file, report)
    options = cache_options(policy, unscreened, embedder)
    show(
        replay(
            file,
            columns=column,
            day_first=day_first,
            limit=limit,
            costs=costs_from(**costs),
            ttl=ttl,
            **options,
        ),
        report=report,
    )


@main.command("explain")
@click.argument("a")
@click.argument("b")
@policy_options
@json_option
def explain_command(a: str, b: str, **options: Any) -> None:
    """Say whether, and why, an answer to A would be served for B."""
    show(compare(a, b, **cache_options(**options)))


def _keep(file: Path, *outputs: Path | None) -> None:
    if any(output and output.exists() and output.samefile(file) for output in outputs):
        raise click.UsageError(f"That would overwrite {file}. Name another file to write.")


_scope = click.option(
    "--scope",
    "names",
    multiple=True,
    metavar="NAME=VALUE",
    callback=assignments,
    help="A scope name. May be repeated.",
)
_conditions = together(
    *(
        click.option(f"--{name}", help=f"Only entries of this {name}.")
        for name in ("source", "intent", "topic", "tenant", "user", "model", "question")
    ),
    click.option("--containing", metavar="TEXT", help="Only with this in the question or answer."),
    click.option(
        "--older-than",
        type=_age,
        metavar="AGE",
        help="Only stored before then, as in 30m, 2h or 7d.",
    ),
    click.option("--newer-than", type=_age, metavar="AGE", help="Only stored since then."),
    click.option("--asked-by", help="Only what this person asked."),
    click.option("--entry-id", help="Only this entry."),
    _scope,
)
_limit = partial(
    click.option, "--limit", type=click.IntRange(1), show_default=True, help="At most so many."
)


def _given(names: dict[str, str], conditions: dict[str, Any]) -> dict[str, Any]:
    if twice := [name for name in names if conditions.get(name) is not None]:
        raise click.UsageError(f"Give {twice[0]} once.")
    return names | {name: value for name, value in conditions.items() if value is not None}


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(" ", "seconds")


@main.command("stats")
@click.option("--last", type=click.Choice(list(WINDOWS)), help="Only this recent time.")
@click.option("--reset", is_flag=True, help="Print the figures, then start them afresh.")
@cost_options
@report_option
@_on_a_store
def stats_command(last: Window | None, reset: bool, report: Path | None, **costs: Any) -> None:
    """Hit rate, false-hit rate and savings, for every process on the store."""
    if reset and last:
        raise click.UsageError("--reset clears the figures of all time, so leave out --last.")
    cache = operations()
    result = cache.report(costs_from(**costs), last=last)
    figures = {name: value for name, value in result.json().items() if name != "worst"}  # no text
    show(figures, str(result))
    if report:
        result.save_report(report)
    if reset:
        cache.reset_stats()


def _row(entry: Entry) -> tuple[object, ...]:
    question = textwrap.shorten(entry.question[:500], 60)
    return entry.id, _time(entry.created_at), entry.names.get("tenant", ""), question


def _listed(rows: list[tuple[object, ...]], *more: str) -> str:
    return table(rows, ("id", "stored", "tenant", "question", *more)) if rows else "No entries."


@main.command("list")
@_limit(default=50)
@_conditions
@_on_a_store
def list_command(limit: int, names: dict[str, str], **conditions: Any) -> None:
    """List entries."""
    entries = operations().entries(limit, **_given(names, conditions))
    show(entries, _listed(list(map(_row, entries))))


@main.command("search")
@click.argument("text")
@_limit(default=10)
@click.option("--embedder", metavar="MODULE:NAME", help="Your own, if the cache uses it.")
@_conditions
@_on_a_store
def search_command(
    text: str, embedder: str | None, limit: int, names: dict[str, str], **conditions: Any
) -> None:
    """Find the entries that contain TEXT, then those nearest to it in meaning."""
    own = imported(embedder) if embedder else default_embedder(named_folder())
    own = own if isinstance(own, Embedder | None) else Embedder(own)
    cache = operations(embedder=own)
    found = cache.search(text, limit, **_given(names, conditions))
    rows = [
        (*_row(one.entry), "has the text" if one.contains_text else f"{one.distance:.2f}")
        for one in found
    ]
    show(found, _listed(rows, "distance"))


@main.command("show")
@click.argument("entry_id")
@_on_a_store
def show_command(entry_id: str) -> None:
    """Show one entry."""
    if not (found := operations().entries(1, entry_id=entry_id)):
        raise click.ClickException(
            f"No entry has the id {printable(entry_id)}. It may have expired."
        )
    entry = found[0]
    fields = entry.model_dump(exclude={"answer", "key", "space"})
    fields |= {"created_at": _time(entry.created_at), "expires_at": _time(entry.expires_at)}
    show(entry, table(list(fields.items())))


@main.command("invalidate")
@click.option("--all", "everything", is_flag=True, help="Remove every entry.")
@click.option("--dry-run", is_flag=True, help="Show what would be removed, and remove nothing.")
@_conditions
@_on_a_store
def invalidate_command(
    everything: bool, dry_run: bool, names: dict[str, str], **conditions: Any
) -> None:
    """Remove the entries that meet all the conditions."""
    if everything == bool(given := _given(names, conditions)):
        raise click.UsageError("Give conditions, such as --source doc:1, or else --all.")
    cache = operations()
    if dry_run:
        some = cache.entries(20, **given)
        count = cache.invalidate(dry_run=True, **given) if given else cache.stats().entries or 0
        text = f"{_listed(list(map(_row, some)))}\nEntries that would be removed: {count:,}"
        show({"removed": 0, "would_remove": count}, text)
    else:
        removed = cache.clear() if everything else cache.invalidate(**given)
        show({"removed": removed}, f"Entries removed: {removed:,}")


@main.command("erase")
@click.option("--tenant", help="The tenant, or the one that the user belongs to.")
@click.option("--user", help="The person, whether named by user or by asked_by.")
@_on_a_store
def erase_command(**who: str | None) -> None:
    """Remove a tenant or a person, from the store's logs and snapshots too."""
    if not (given := _given({}, who)):
        raise click.UsageError("Give --tenant, --user or both.")
    cache = operations()
    removed = cache.erase(**given)
    if not removed and given.keys() == {"tenant"}:
        _suggest(cache, "tenant", given["tenant"], "That tenant had no entries.")
    show({"removed": removed}, f"Erased. Entries removed: {removed:,}")


@main.command("restore")
@_on_a_store
def restore_command() -> None:
    """Bring back the entries that were set aside after a crash or a failover.

    Some of them may have been invalidated just before it, so repeat recent invalidations first.
    """
    restored = operations().restore()
    show({"restored": restored}, f"Entries restored: {restored:,}")


@main.command("export")
@click.argument("file", type=Output())
@_on_a_store
def export_command(file: Path) -> None:
    """Write the store to FILE, as JSON Lines."""
    show(operations().export(file, progress=True))


@main.command("import")
@click.argument("file", type=FILE)
@_on_a_store
def import_command(file: Path) -> None:
    """Add what `export` wrote to a store, which may be a new one."""
    export = transfer.check(file, progress=True)  # first, so that a bad file leaves no new store
    cache = operations(create=True)
    show(done := cache.import_(export, progress=True))
    if done.skipped:
        click.echo("An entry is skipped if it has expired, or the store has one as new.", err=True)
    elif not done.entries:
        click.echo(printable(f"{file} holds no entries."), err=True)
    if off := cache.disabled():
        click.echo(printable(_state(off)), err=True)


def _state(off: list[str]) -> str:
    if "*" in off:
        return "The cache is disabled."
    return f"The cache is enabled{', except for: ' + ', '.join(off) if off else ''}."


def _suggest(cache: Operations, kind: str, value: str, problem: str) -> None:
    """A mistyped name changes nothing, and would pass for success."""
    alike = difflib.get_close_matches(value, list(cache.stats().by[kind]), 5, 0)
    hint = f" The most alike: {', '.join(alike)}." if alike else ""
    click.echo(printable(problem + hint), err=True)


def _switch(name: str, help_: str) -> None:
    @main.command(name, help=help_)
    @click.option("--intent", help="Only this intent.")
    @click.option("--tenant", help="Only this tenant.")
    @_on_a_store
    def command(**only: str | None) -> None:
        cache = operations()
        getattr(cache, name)(**only)
        for kind, value in _given({}, only).items():
            # An imported store has entries, but no counts.
            if value not in cache.stats().by[kind] and not cache.entries(1, **{kind: value}):
                _suggest(cache, kind, value, f"No request or entry has that {kind}.")
        show({"disabled": (off := cache.disabled())}, printable(_state(off)))


_switch("disable", "The kill switch: stop serving and storing, in every process.")
_switch("enable", "Undo `disable`.")


@main.command("warm")
@click.argument("file", type=FILE)
@click.option("--top", type=click.IntRange(1), help="Only so many of the most frequent questions.")
@_ttl(help="Seconds.")
@_columns
@click.option(
    "--ignore", multiple=True, metavar="COLUMN", help="A column to pass over. May be repeated."
)
@_scope
@policy_options
@_on_a_store
def warm_command(
    file: Path,
    top: int | None,
    column: dict[str, str],
    ignore: tuple[str, ...],
    ttl: float,
    names: dict[str, Any],
    **options: Any,
) -> None:
    """Publish approved answers from a file.

    FILE has the columns question and answer, and optionally source. A row is for everyone, unless
    --scope or its own tenant, user, locale, language or plan narrows that. Any other column is
    refused, unless --column or --ignore names it.
    """
    store, namespace = _shared("store"), _shared("namespace")
    with SemanticCache(store, namespace=namespace, **cache_options(**options)) as cache:
        result = warm(cache, file, top=top, ttl=ttl, columns=column, ignore=ignore, **names)
    show(result)
    if result.refused:
        raise click.exceptions.Exit(1)


@main.command("review")
@click.option(
    "--labels",
    type=Output(),
    metavar="FILE",
    default="labels.jsonl",
    show_default=True,
    help="Added to, for `calibrate`.",
)
@_limit(default=20, help="Of each kind.")
@_on_a_store
def review_command(labels: Path, limit: int) -> None:
    """Label sampled matches, then near misses. A wrong match is never served again."""
    show(review(operations(), labels, limit=limit))


@main.command("download")
@click.option(
    "--to",
    type=click.Path(file_okay=False, path_type=Path),
    envvar="SEMCACHE_MODELS",
    show_envvar=True,
    help="A folder, for models=.",
)
@json_option
def download_command(to: Path | None) -> None:
    """Fetch the default models, as for an image build."""
    homes = download(to)
    show({"models": homes}, "\n".join(map(str, homes)))


@main.command("doctor")
@_store()
@_namespace
@json_option
def doctor_command() -> None:
    """Check the models, the store and the kill switch. Exits with 1 on a problem."""
    show(result := doctor(_shared("store"), namespace=_shared("namespace")))
    if not result.ok:
        raise click.exceptions.Exit(1)
