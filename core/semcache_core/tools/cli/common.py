"""Options and output that the subcommands share."""

import json
import os
import pkgutil
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from pydantic_core import to_jsonable_python

from semcache_core.display import Displayed, printable
from semcache_core.operations import Operations
from semcache_core.policy.files import load_policy
from semcache_core.policy.options import Policy
from semcache_core.stats.costs import Costs
from semcache_core.stores import open_store
from semcache_core.types import StoreError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class Commands(click.Group):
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
        import semcache_core.tools.reports.page  # noqa: F401
    return path


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
report_option = click.option(
    "--report",
    type=Output(),
    metavar="FILE",
    callback=_needs_report_extra,
    help="Write an HTML report.",
)
store_options = together(
    click.option(
        "--store",
        "--url",
        envvar="SEMCACHE_URL",
        required=True,
        show_envvar=True,
        metavar="URL",
        help="A file or a Redis URL.",
    ),
    click.option("--namespace", help="On Redis, the cache's namespace."),
)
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


def operations(store: str, namespace: str | None) -> Operations:
    opened = Operations(
        open_store(store, namespace=namespace, max_entries=None, clock=time.time, create=False),
        time.time,
    )
    return click.get_current_context().with_resource(opened)


def show(
    result: object, as_json: bool, text: str | None = None, report: Path | None = None
) -> None:
    click.echo(json.dumps(to_jsonable_python(result), indent=2) if as_json else text or str(result))
    if report and isinstance(result, Displayed):
        result.save_report(report)
        click.echo(f"Wrote {report}", err=True)
