"""Sends BANKING77's customer questions through ChatOpenAI and the cache, on both stores.

The API is a loopback stand-in that gives one answer per intent, so a hit is wrong exactly when
it carries another intent's answer.
"""

import argparse
import random
import sys
from pathlib import Path
from uuid import uuid4

from langchain_core.globals import set_llm_cache
from langchain_openai import ChatOpenAI
from pydantic import SecretStr
from tqdm import tqdm

from langchain_semcache import SemCache
from semcache_core import Policy
from semcache_core.tools.tables import read_table
from stand_ins.openai_server import OpenAIServer
from stand_ins.redis_server import NoRedis, redis_with_search

SYSTEM = ("system", "You are the support assistant of a bank. Answer briefly.")


def send(store: str, cache: SemCache, rows: list[tuple[str, ...]]) -> None:
    answers = {question: f"See our page on {intent}." for question, intent in rows}
    set_llm_cache(cache)
    with OpenAIServer(lambda body: answers[body["messages"][-1]["content"]]) as api:
        model = ChatOpenAI(model="stand-in", base_url=api.url, api_key=SecretStr("none"))
        wrong = sum(
            model.invoke([SYSTEM, ("human", question)]).text != answers[question]
            for question, _ in tqdm(rows, desc=store, unit=" questions")
        )
    stats, saved = cache.core.stats(), len(rows) - len(api.requests)
    print(f"\n{store}: {len(rows):,} questions")
    tiers = f"{stats.exact} exact, {stats.semantic} semantic"
    print(f"  calls saved  {saved:5,}  ({saved / len(rows):.1%}; {tiers})")
    print(f"  wrong hits   {wrong:5,}" + (f"  ({wrong / saved:.1%} of hits)" if saved else ""))
    print("  reasons for misses and bypasses")
    for reason, count in stats.reasons.items():
        print(f"    {count:5,}  {reason}")
    cache.clear()
    cache.core.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="BANKING77's test.csv or train.csv")
    parser.add_argument("--limit", type=int, default=3000, help="questions to send (3000)")
    parser.add_argument("--unscreened", action="store_true", help="let personal questions in too")
    arguments = parser.parse_args()
    try:
        rows = read_table(arguments.csv, ["text", "category"])
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    if not rows or arguments.limit < 1:
        sys.exit("There are no questions to send.")
    random.Random(0).shuffle(rows)
    rows = rows[: arguments.limit]
    policy = Policy.unscreened() if arguments.unscreened else Policy()
    send("embedded", SemCache(":memory:", policy=policy, timeout=30), rows)
    try:
        with redis_with_search() as url:
            namespace = f"example-{uuid4().hex}"
            send("Redis", SemCache(url, policy=policy, timeout=30, namespace=namespace), rows)
    except NoRedis as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
