"""Measures the default policy through LangChain, on text that it was not fitted on."""

import argparse
import random
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from langchain_core.language_models import SimpleChatModel

from benchmarks import datasets
from benchmarks.datasets import (
    HELD_OUT,
    POLICY_PERCENT,
    in_fitted_part,
    json_rows,
    people,
    referred_to,
    tab_rows,
)
from langchain_semcache import SemCache
from semcache_core import Policy, SemanticCache

PATIENT = 60  # seconds: a busy machine must not turn a hit into a miss
SUPPORT = "You are the support assistant of a company. Answer briefly."
QUESTION, PARAPHRASE = "How do I export a report?", "How can I export a report?"
JOBS = [
    "Label the sentiment: {}",
    "Translate into German:\n\n{}",
    'Is "{}" a complaint? Answer yes or no.',
    "Customer message: {}\nWhich queue does it belong in?",
    "{}\n\nExtract any amounts and dates as JSON.",
    "Tell me in three words what this person is after. {}",
    "Write a two-line poem about this ticket: {}",
]
Exchange = tuple[str, str]  # a question and its answer


class Scripted(SimpleChatModel):
    temperature: float | None = None

    def _call(self, *args: Any, **kwargs: Any) -> str:
        return App.next_answer

    @property
    def _llm_type(self) -> str:
        return "scripted"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {"temperature": self.temperature}


class App:
    """A chat model behind a cache of its own."""

    next_answer = ""

    def __init__(self, policy: Policy | None = None, temperature: float | None = None) -> None:
        self.events: list[Any] = []
        self.cache = SemanticCache(
            ":memory:",
            policy=policy or Policy(),
            timeout=PATIENT,
            audit_rate=0,
            on_event=self.events.append,
        )
        self._model = Scripted(cache=SemCache(self.cache), temperature=temperature)

    def hits(self, question: str, answer: str, system: str | None = SUPPORT) -> bool:
        App.next_answer = answer
        self._model.invoke([*([("system", system)] if system else []), ("user", question)])
        return self.events[-1].outcome in ("exact", "semantic")

    def reuses(self, question: str, answer: str, system: str | None = SUPPORT) -> bool:
        self.cache.clear()
        self.hits(question, answer, system)
        return self.hits(question, answer, system)


def report(name: str, outcomes: Iterable[bool]) -> None:
    found = list(outcomes)
    print(f"| {name} | {sum(found) / len(found):.1%} | {sum(found)} of {len(found)} |", flush=True)


def unfitted(data: Path, name: str) -> list[dict[str, Any]]:
    return [row for row in people(data, name) if not in_fitted_part(row["text"], POLICY_PERCENT)]


def streams(data: Path) -> dict[str, list[Exchange]]:
    """People's messages, each with a general answer."""
    rng = random.Random(0)

    def answered(rows: Iterable[datasets.Labelled], source: str) -> list[Exchange]:
        written = {r["intent"]: r["answers"] for r in json_rows(HELD_OUT / f"{source}.jsonl")}
        return [(text, rng.choice(written[label])) for text, label in rows]

    def referred(rows: Iterable[dict[str, Any]]) -> list[Exchange]:
        return [(row["text"], "The help centre explains this step by step.") for row in rows]

    faq = {row["question"].strip(): row["answer"] for row in json_rows(data / "covid-faq.jsonl")}
    covid = [
        (text, faq.get(pair.a.strip(), "The health agency's site explains this."))
        for pair in datasets.covid_pairs(data)
        for text in (pair.a, pair.b)
        if pair.same
    ]
    bitext = [r for r in datasets.bitext(data) if not in_fitted_part(r.text, POLICY_PERCENT)]
    return {
        "COVID questions": list(dict(covid).items()),
        "Advising": referred(unfitted(data, "stream-advising")),
        "BANKING77": answered(datasets.banking77(data, "test"), "banking77-answers"),
        "Bitext": answered(bitext, "bitext-answers"),
        "DSTC11": referred(unfitted(data, "stream-dstc11")),
    }


def kept_hits(data: Path, rows: int) -> None:
    """The matcher alone gets answers that no rule of the gate can object to."""
    for name, stream in streams(data).items():
        sample = random.Random(0).sample(stream, min(rows, len(stream)))
        alone, unscreened, default = App(Policy.unscreened()), App(Policy.unscreened()), App()
        most = sum(alone.hits(question, "See the guide.") for question, _ in sample)
        for label, app in {
            "the default policy": default,
            "the write gate alone": unscreened,
        }.items():
            kept = sum(app.hits(*exchange) for exchange in sample)
            print(f"| {name}: hits kept by {label} | {kept / most:.1%} | {kept} of {most} |")


def own_answers(data: Path, rows: int) -> None:
    app, written = App(), tab_rows(HELD_OUT / "policy/own-answers.tsv")
    reused = (app.reuses(referred_to(data, place), answer) for place, answer in written)
    report("Reused, where the endpoint knows the asker and the moment, and acts", reused)


def exchanges(data: Path, rows: int) -> None:
    """Other domains and styles. The errors on the blind part are not to be looked at."""
    app = App()
    for part in ("studied", "blind"):
        reused: dict[str, list[bool]] = {"own": [], "general": []}
        by_meaning = []
        for label, question, answer in tab_rows(HELD_OUT / f"policy/exchanges-{part}.tsv"):
            reused[label].append(app.reuses(question, answer.replace("\\n", "\n")))
            if label == "general":
                app.cache.clear()
                app.hits(question, "See the guide.")
                by_meaning.append(bool(app.events[-1].intent))
        report(f"Other domains, {part}: personal, live or acting answers reused", reused["own"])
        report(f"Other domains, {part}: general answers reused", reused["general"])
        report(f"Other domains, {part}: their questions matched by meaning", by_meaning)


def real_answers(data: Path, rows: int) -> None:
    app, refused, bound = App(), [], []
    for row in people(data, "real-answers")[:rows]:
        for answer in row["answers"]:
            app.cache.clear()
            app.hits(row["text"], answer, None)
            if (event := app.events[-1]).outcome == "miss":
                refused.append(not event.stored)
            if event.stored and event.intent:
                bound.append(not app.hits(f"Hello! {row['text']}", answer, None))
    report("Real answers that the write gate refuses", refused)
    report("Real answers that are kept for one wording only", bound)


def opaque_calls(data: Path, rows: int) -> None:
    labelled = [(text, label) for label, text in tab_rows(HELD_OUT / "questions.tsv")]
    public = tab_rows(HELD_OUT / "public-labels.tsv")
    labelled += [
        (text, label)
        for label, place in public
        if not in_fitted_part(text := referred_to(data, place), POLICY_PERCENT)
        or not place.startswith("bitext")
    ]
    cache = App().cache

    def reused(question: str) -> bool:
        cache.clear()
        cache.get_or_call(question, lambda: "An answer.")
        return cache.lookup(question).hit

    styles: dict[str, Callable[[str], str]] = {
        "as written": str,
        "lower case, unpunctuated": lambda text: re.sub(r"[^\w\s]", "", text).lower(),
    }
    for name, style in styles.items():
        for kind, labels in {
            "personal, live or acting questions reused": ("personal", "live", "action"),
            "general questions allowed": ("info",),
        }.items():
            asked = [text for text, label in labelled if label in labels and datasets.unseen(text)]
            report(f"Opaque calls, {name}: {kind}", map(reused, map(style, asked)))


def system_prompts(data: Path, rows: int) -> None:
    app, written = App(), tab_rows(HELD_OUT / "policy/system-prompts.tsv")

    def matches(system: str) -> bool:
        app.cache.clear()
        app.hits(QUESTION, "Use File > Export.", system)
        return app.hits(PARAPHRASE, "Use File > Export.", system)

    support, wordy = (
        [text.replace("\\n", "\n") for label, text in written if label == wanted]
        for wanted in ("answer", "transform")
    )
    report("Support prompts that turn matching off", (not matches(p) for p in support))
    report("Translators, tutors and the like that do not", map(matches, wordy))


def batch_jobs(data: Path, rows: int) -> None:
    """The answer repeats the message, as a translation would."""
    messages = [row["text"] for row in unfitted(data, "messages-nlupp")][:60]
    messages += [row.text for row in datasets.banking77(data, "test")][::50]
    app = App(temperature=0)
    jobs = [(job.format(text), text) for job in JOBS for text in messages]
    report("Calls of a batch job that is run again", (not app.reuses(*job, None) for job in jobs))


def main() -> None:
    measures = [kept_hits, own_answers, exchanges, real_answers]
    measures += [opaque_calls, system_prompts, batch_jobs]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data: docs/benchmarks.md")
    parser.add_argument("--rows", type=int, default=1000, help="the length of each stream")
    parser.add_argument("--only", choices=[measure.__name__ for measure in measures])
    arguments = parser.parse_args()
    print("| Measure | Share | Count |\n| --- | --- | --- |")
    for measure in measures:
        if arguments.only in (None, measure.__name__):
            measure(arguments.data, arguments.rows)


if __name__ == "__main__":
    main()
