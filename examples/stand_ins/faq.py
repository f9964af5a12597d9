"""A corpus, traffic and a scoreboard for the RAG examples."""

import argparse
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from semcache_core import Policy, SemanticCache
from semcache_core.matching.models.defaults import default_embedder
from semcache_core.tools.tables import read_table
from stand_ins.wire import Json

_SAMPLE = [
    ("How do I export a report?", "How can I export a report?", "Choose Export in the File menu."),
    (
        "What is your warranty policy?",
        "Could you describe your warranty policy?",
        "It runs two years.",
    ),
    ("How long does a repair take?", "How long will a repair take?", "It takes three days."),
    ("How do I contact the sales team?", "How can I reach the sales team?", "Write to the desk."),
    ("How do I enable dark mode?", "How can I turn on dark mode?", "Pick Dark under Themes."),
    ("How do I invite a teammate?", "How can I invite a colleague?", "Press Invite under People."),
]


def embed(text: str) -> list[float]:
    """Real retrieval needs a real embedder, and the cache's own is at hand."""
    embedder = default_embedder(None) or sys.exit("The default embedder is needed.")
    return [float(value) for value in embedder(text)]


def stand_in_model(body: Json) -> str:
    """Not a language model: it names the question and the documents that it was shown."""
    prompt = body["messages"][-1]["content"]
    question = re.findall(r"(?:Question|Query): (.*)", prompt)[-1]
    return json.dumps([question, re.findall(r"\[(doc-\d+ v\d+)\]", prompt)])


@dataclass
class Faq:
    texts: dict[str, str]
    pairs: list[tuple[str, str]]  # a question, and a paraphrase of it
    policy: Policy

    @classmethod
    def from_arguments(cls, description: str | None) -> "Faq":
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("data", type=Path, nargs="?", help="a folder with COVID-QA's files")
        parser.add_argument("--unscreened", action="store_true", help="skip the classifier")
        arguments = parser.parse_args()
        answers, pairs = [row[2] for row in _SAMPLE], [row[:2] for row in _SAMPLE]
        if data := arguments.data:
            try:
                lines = (data / "covid-faq.jsonl").read_text(encoding="utf-8-sig").split("\n")
                answers = [json.loads(line)["answer"] for line in lines if line.strip()]
                rows = read_table(
                    data / "covid-pairs-en.csv", ["question_1", "question_2", "similar"]
                )
            except (OSError, ValueError, KeyError) as error:
                sys.exit(f"Cannot read COVID-QA's files in {data}: {error!r}")
            pairs = [(a, b) for a, b, similar in rows if similar == "1"]
        texts = {f"doc-{n}": f"[doc-{n} v1] {answer}" for n, answer in enumerate(answers)}
        return cls(texts, pairs, Policy.unscreened() if arguments.unscreened else Policy())

    def cache(self) -> SemanticCache:
        return SemanticCache(":memory:", policy=self.policy, timeout=30, audit_rate=0)

    def score(
        self, cache: SemanticCache, ask: Callable[[str], str], edit: Callable[[str, str], object]
    ) -> None:
        """Ask the questions, then their paraphrases; edit a tenth of the corpus, and ask again."""
        questions = list(dict.fromkeys(question for question, _ in self.pairs))
        paraphrases = [paraphrase for _, paraphrase in self.pairs]

        def hits(cache: SemanticCache) -> int:
            return (stats := cache.stats()).exact + stats.semantic

        bare = self.cache()
        for question in questions:
            bare.get_or_call(question, lambda: "An answer.")
        possible = sum(bare.get_or_call(text, lambda: "An answer.").hit for text in paraphrases)

        answered_as = {q: json.loads(ask(q))[0] for q in tqdm(questions, "questions")}
        before = hits(cache)
        served = [json.loads(ask(text))[0] for text in tqdm(paraphrases, "paraphrases")]
        reused = hits(cache) - before
        original = {paraphrase: question for question, paraphrase in self.pairs}
        wrong = sum(
            source not in (text, answered_as[question]) and original.get(source) != question
            for (question, text), source in zip(self.pairs, served, strict=True)
        )
        print(f"{len(paraphrases)} paraphrases: {reused} hits, {wrong} for another question")
        print(f"The matcher alone, on the bare questions: {possible} hits")

        edited = list(self.texts)[::10]
        for id_ in edited:
            edit(id_, self.texts[id_].replace(" v1]", " v2]", 1) + " This page was corrected.")
        before = hits(cache)
        again = [json.loads(ask(text))[1] for text in tqdm(paraphrases + questions, "after edits")]
        stale = sum(any(f"{id_} v1" in cited for id_ in edited) for cited in again)
        print(
            f"After editing {len(edited)} of {len(self.texts)} documents: "
            f"{hits(cache) - before} hits in {len(again)} requests, {stale} stale"
        )
