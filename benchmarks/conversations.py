"""Replays people's conversations through `wrap`, opened in other ways and after other openings."""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from openai import OpenAI
from tqdm import tqdm

from benchmarks import datasets
from benchmarks.quality import PATIENT, print_head, print_row, share
from semcache_core import SemanticCache
from semcache_core.openai import wrap
from stand_ins.openai_server import OpenAIServer

FOLLOW_UPS = 3
GREETINGS = ("hi", "Hello!", "hey there", "Good morning")


def follow_ups(data: Path) -> list[list[str]]:
    """The turns after each conversation's first."""
    rows = datasets.people(data, "turns")
    return [[*r["earlier"][1:], r["text"]] for r in rows if len(r["earlier"]) == FOLLOW_UPS]


def talk(client: OpenAI, api: OpenAIServer, turns: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Each answer, and whether it cost no model call."""
    messages: list[Any] = [{"role": "system", "content": "You are a helpful assistant."}]
    for text in turns:
        messages.append({"role": "user", "content": text})
        calls = len(api.requests)
        reply = client.chat.completions.create(model="m", messages=messages)
        answer = reply.choices[0].message.content or ""
        messages.append({"role": "assistant", "content": answer})
        yield answer, len(api.requests) == calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data: docs/benchmarks.md")
    data = parser.parse_args().data
    pairs = list({pair.a: pair for pair in datasets.covid_pairs(data) if pair.same}.values())
    chains = follow_ups(data)
    openings: dict[str, list[bool]] = defaultdict(list)
    later: dict[str, list[bool]] = defaultdict(list)
    crossed = []
    with OpenAIServer() as api:
        for number, chain in enumerate(tqdm(chains, leave=False, disable=None)):
            pair, other = pairs[number % len(pairs)], pairs[(number + len(pairs) // 2) % len(pairs)]
            with SemanticCache(":memory:", timeout=PATIENT) as cache:
                client = wrap(OpenAI(base_url=api.url, api_key="none"), cache)
                first = {answer for answer, _ in talk(client, api, [pair.a, *chain])}
                ways = {
                    "The same words": [pair.a],
                    "A greeting, then the same words": [GREETINGS[number % len(GREETINGS)], pair.a],
                    "A paraphrase": [pair.b],
                }
                for name, opening in ways.items():
                    saved = [s for _, s in talk(client, api, [*opening, *chain])]
                    openings[name].append(opened := saved[-FOLLOW_UPS - 1])
                    later[name] += saved[-FOLLOW_UPS:] if opened else []
                _, *answers = (answer for answer, _ in talk(client, api, [other.a, *chain]))
                crossed += [answer in first for answer in answers]
    print_head(
        f"{len(chains)} conversations, opened again with", "Opening", "Follow-ups, after a hit"
    )
    for name in openings:
        print_row([name, share(openings[name]), f"{share(later[name])} of {len(later[name])}"])
    print(f"Served after another opening: {sum(crossed)} of {len(crossed)} follow-ups")


if __name__ == "__main__":
    main()
