"""A tour of the cache, with no key and no server."""

from typing import Any

from langchain_core.globals import set_llm_cache
from langchain_core.language_models import SimpleChatModel
from langchain_core.messages import BaseMessage

from langchain_semcache import SemCache
from semcache_core import depends_on, scope


class StandInModel(SimpleChatModel):
    """Not a language model: it numbers its answers, so that a reused one is easy to see."""

    calls: int = 0

    @property
    def _llm_type(self) -> str:
        return "stand-in"

    def _call(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> str:
        self.calls += 1
        return f"stand-in model's answer {self.calls}"


cache = SemCache()
set_llm_cache(cache)
model = StandInModel()


def ask(title: str, question: str, tenant: str = "acme") -> None:
    with scope(tenant=tenant), depends_on("doc:security"):
        reply = model.invoke(question)
    details = reply.response_metadata["semcache"]
    print(f"{title}\n  [{tenant}] {question}")
    print(f"  {details['outcome']}: {details['reason']}\n  -> {reply.text}\n")


ask("A new question", "How do I enable two-step verification?")
ask("The same, typed differently", "how do i enable two-step verification")
ask("A paraphrase", "How can I turn on two-step verification?")
ask("A near match that must not hit", "How do I disable two-step verification?")
ask("Another tenant", "How do I enable two-step verification?", tenant="globex")
ask("A personal question", "What is my balance?")
removed = cache.invalidate(source="doc:security")
ask(f"After invalidating a source ({removed} entries)", "How do I enable two-step verification?")
print(f"{cache.stats().requests} questions, {model.calls} calls to the stand-in model.")
