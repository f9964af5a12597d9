"""What must, and what must not, separate two LangChain calls."""

import time
from functools import partial
from pathlib import Path

import httpx2
import pytest
from langchain_core.caches import BaseCache
from langchain_core.language_models import SimpleChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_openai import OpenAI
from pydantic import create_model

from langchain_semcache import SemCache
from semcache_core import depends_on, scope
from stand_ins.openai_server import OpenAIServer
from tests.helpers import OTHER, PARAPHRASE, QUESTION, TRAP, python

pytestmark = pytest.mark.usefixtures("core")


class Anonymous(SimpleChatModel):
    """Reports no parameters and no finish reason."""

    says: str
    temperature: float = 0
    calls: int = 0
    _llm_type = property(lambda self: "anonymous")

    def _call(self, *args, **kwargs):
        self.calls += 1
        return self.says


def test_only_the_question_is_embedded(install, chat, api):
    embedded = []
    install(embedder=lambda text: embedded.append(text) or [1.0, 0.0])
    for question in (QUESTION, OTHER):
        chat().invoke([("system", "You are a helpful assistant."), ("human", question)])
    assert (embedded, len(api.requests)) == ([QUESTION, OTHER], 2)


def test_a_paraphrase_hits_under_full_scoping_and_a_trap_does_not(install, any_store, chat, do):
    install(**any_store, require=["tenant"])
    with scope(tenant="acme", plan="pro"):
        texts = [
            do(chat(temperature=0), "invoke", [("system", "Be brief."), ("human", question)]).text
            for question in (QUESTION, PARAPHRASE, TRAP)
        ]
    assert texts == ["Answer number 1.", "Answer number 1.", "Answer number 2."]


@pytest.mark.parametrize(
    "vary",
    [
        lambda chat, model: chat(model="gpt-4o"),
        lambda chat, model: chat(temperature=0.2),
        lambda chat, model: chat(max_tokens=5),
        lambda chat, model: chat(api_key="another"),
        lambda chat, model: chat(api_key=lambda: "another"),
        lambda chat, model: chat(default_headers={"X-Route": "b"}),
        lambda chat, model: model.bind(stop=["X"]),
        lambda chat, model: model.bind_tools([create_model("Search", query=str)]),
        lambda chat, model: model.model_copy(update={"model_name": "gpt-4o"}),
        lambda chat, model: setattr(model, "temperature", 0.5) or model,
    ],
)
def test_each_setting_separates(chat, api, do, vary):
    model = chat()
    do(model, "invoke", QUESTION)
    varied = vary(chat, model)
    assert [do(varied, "invoke", QUESTION).text for _ in range(2)] == ["Answer number 2."] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"max_retries": 3, "timeout": 9},
        {"streaming": True},
        {"http_client": httpx2.Client()},
        {"model_kwargs": {"user": "u1"}},
    ],
)
def test_how_an_answer_travels_does_not_separate(chat, api, options):
    chat().invoke(QUESTION)
    assert chat(**options).invoke(QUESTION).text == "Answer number 1."


def test_an_endpoint_from_the_environment_separates(chat, api, monkeypatch):
    with OpenAIServer(lambda body: "From the other server.") as other:
        texts = []
        for url in (api.url, other.url):
            monkeypatch.setenv("OPENAI_BASE_URL", url)
            texts += [
                chat(base_url=None).invoke(QUESTION).text,
                OpenAI(api_key="none").invoke(QUESTION),
            ]
    assert texts == ["Answer number 1.", "Answer number 2.", *["From the other server."] * 2]


def test_a_model_with_no_identity_is_cached_for_that_object_only(do):
    one = Anonymous(says="one")
    assert [do(one, "invoke", q).text for q in (QUESTION, PARAPHRASE)] == ["one", "one"]
    assert one.calls == 1
    one.temperature = 0.5
    do(one, "invoke", QUESTION)
    assert one.calls == 2
    # Each of these dies at once, and the next is likely to get its address.
    assert [do(Anonymous(says=text), "invoke", QUESTION).text for text in "abcd"] == list("abcd")


def test_reported_parameters_count_whatever_their_type():
    class Local(Anonymous):
        weights: object
        _identifying_params = property(lambda self: {"weights": self.weights, "client": Anonymous})

    class Opaque:
        pass

    values = {
        "a": Path("a.gguf"),
        "b": Path("b.gguf"),
        "c": Opaque(),
        "d": Opaque(),
        "again": Path("a.gguf"),
    }
    texts = [
        Local(says=name, weights=value).invoke(QUESTION).text for name, value in values.items()
    ]
    assert texts == list("abcda")


@pytest.mark.parametrize(
    "bind",
    [
        lambda model: model.bind(response_format={"type": "json_object"}),
        lambda model: model.bind_tools([create_model("Search", query=str)], tool_choice="required"),
    ],
)
def test_published_text_never_answers_a_call_that_wants_structure(chat, core, bind):
    core.publish(QUESTION, "Approved.")
    assert [model.invoke(QUESTION).text for model in (chat(), bind(chat()))] == [
        "Approved.",
        "Answer number 1.",
    ]


def test_a_schema_is_more_than_its_name(chat, api, do):
    api.respond = lambda body: '{"a": 1, "b": 2}'
    do(chat().with_structured_output(create_model("Out", a=int)), "invoke", QUESTION)
    assert (
        do(chat().with_structured_output(create_model("Out", a=int, b=int)), "invoke", QUESTION).b
        == 2
    )
    assert len(api.requests) == 2


def test_images_separate(chat):
    def ask(image):
        picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}}
        return (
            chat()
            .invoke([HumanMessage([{"type": "text", "text": "Describe this picture."}, picture])])
            .text
        )

    assert [ask(image) for image in ("AAAA", "BBBB", "AAAA")] == [
        f"Answer number {n}." for n in (1, 2, 1)
    ]


def test_retrieved_context_is_matched_exactly_and_the_question_by_meaning(chat):
    context = "Accounts can be protected with a second factor in the settings. " * 170

    def ask(context, question):
        return (
            chat().invoke([("system", f"Answer from this:\n{context}"), ("human", question)]).text
        )

    asked = [
        (context, QUESTION),
        (context, OTHER),
        (context, PARAPHRASE),
        (context + "Not now.", QUESTION),
    ]
    assert [ask(*pair) for pair in asked] == [f"Answer number {n}." for n in (1, 2, 1, 3)]


def test_ids_and_usage_in_history_do_not_separate_but_its_content_does(chat):
    def ask(id_, result):
        usage = {"input_tokens": len(id_), "output_tokens": 1, "total_tokens": 9}
        call = {"name": "search", "args": {"q": "2fa"}, "id": id_}
        asking = AIMessage(
            "", id=id_, tool_calls=[call], usage_metadata=usage, response_metadata={"id": id_}
        )
        return (
            chat()
            .invoke([HumanMessage(QUESTION, id=id_), asking, ToolMessage(result, tool_call_id=id_)])
            .text
        )

    texts = [ask("a", "In settings."), ask("bb", "In settings."), ask("a", "In the app.")]
    assert texts == [f"Answer number {n}." for n in (1, 1, 2)]


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1.2}, {"use_previous_response_id": True, "use_responses_api": False}],
)
def test_variety_and_server_state_bypass(chat, core, options):
    chat(**options).invoke(QUESTION)
    assert (core.stats().bypasses, core.stats().entries) == (1, 0)


def test_a_string_llms_call_arguments_separate(api, do):
    llm = OpenAI(base_url=api.url, api_key="none")
    asked = [(QUESTION, {}), (PARAPHRASE, {}), (QUESTION, {"max_tokens": 3}), (TRAP, {})]
    assert [do(llm, "invoke", q, **extra) for q, extra in asked] == [
        f"Answer number {n}." for n in (1, 1, 2, 3)
    ]


@pytest.mark.parametrize("kind", ["chat", "chain", "string"])
def test_a_tenant_in_metadata_separates_each_item_of_a_batch(chat, api, core, do, kind):
    model = {
        "chat": chat(),
        "chain": ChatPromptTemplate.from_template("{q}") | chat(),
        "string": OpenAI(base_url=api.url, api_key="none"),
    }[kind]
    do(model, "batch", [QUESTION] * 2, [{"metadata": {"tenant": name}} for name in "ab"])
    do(model, "batch", [QUESTION] * 3, [{"metadata": {"tenant": name}} for name in "cba"])
    do(model, "invoke", QUESTION)
    assert (core.stats().exact, core.stats().entries, core.stats().bypasses) == (2, 3, 1)
    assert core.invalidate(tenant="c") == 1


def test_the_inner_calls_tenant_counts(chat, core):
    outer = RunnableLambda(lambda q: chat().invoke(q, {"metadata": {"tenant": "inner"}}))
    outer.invoke(QUESTION, {"metadata": {"tenant": "outer"}})
    assert (core.invalidate(tenant="outer"), core.invalidate(tenant="inner")) == (0, 1)


@pytest.mark.parametrize("tenant", ["other", "", None])
def test_a_doubtful_tenant_bypasses(chat, core, tenant):
    with scope(tenant="acme"):
        chat().invoke(QUESTION, {"metadata": {"tenant": tenant}})
    assert (core.stats().bypasses, core.stats().entries) == (1, 0)


def test_the_user_parameter_labels_an_entry_for_erasure(chat, core):
    chat().invoke(QUESTION, user="ann")
    assert core.invalidate(asked_by="ann") == 1


def test_an_invalidation_during_the_call_wins(chat, api, core, do):
    api.respond = lambda body: f"Removed {core.invalidate(source='doc')}."
    with depends_on("doc"):
        do(chat(), "invoke", QUESTION)
    assert core.stats().entries == 0


def test_another_process_hits_and_no_credential_is_stored(
    install, shared_store, chat, api, tmp_path
):
    options = {"default_headers": {"Authorization": "top-secret"}, "api_key": "also-secret"}
    install(**shared_store, clock=time.time)
    chat(**options).invoke(QUESTION)
    script = f"""
import httpx2
from langchain_openai import ChatOpenAI
from langchain_semcache import SemCache
cache = SemCache(**{ {k: str(v) for k, v in shared_store.items()}!r}, timeout=30)
model = ChatOpenAI(
    model="gpt-4o-mini", base_url={api.url!r}, http_client=httpx2.Client(), cache=cache,
    **{options!r},
)
print(model.invoke({PARAPHRASE!r}).text)
"""
    assert python("-c", script).strip() == "Answer number 1."
    assert not any(b"-secret" in path.read_bytes() for path in tmp_path.iterdir())


class Wrapper(BaseCache):
    """Its async methods are the default ones, which run these in another thread."""

    def __init__(self, inner, rewrite=lambda prompt, llm_string: (prompt, llm_string)):
        self.inner, self.rewrite = inner, rewrite

    def lookup(self, prompt, llm_string):
        return self.inner.lookup(*self.rewrite(prompt, llm_string))

    def update(self, prompt, llm_string, return_val):
        self.inner.update(*self.rewrite(prompt, llm_string), return_val)

    def clear(self):
        self.inner.clear()


@pytest.mark.parametrize("hashed", [False, True])
async def test_behind_a_wrapper_that_hides_the_model_it_bypasses(chat, cache, hashed):
    wrapper = Wrapper(SemCache(cache), lambda p, s: (p, str(hash(s)) if hashed else s))
    texts = [(await chat(cache=wrapper, api_key=key).ainvoke(QUESTION)).text for key in "ab"]
    assert (texts, cache.stats().bypasses) == (["Answer number 1.", "Answer number 2."], 2)


async def test_a_string_llm_behind_such_a_wrapper_bypasses_too(api, cache):
    for key in "ab":
        await OpenAI(base_url=api.url, api_key=key, cache=Wrapper(SemCache(cache))).ainvoke(
            QUESTION
        )
    assert (len(api.requests), cache.stats().bypasses) == (2, 2)


@pytest.mark.parametrize(
    "rewrite", [lambda p, s, team: (p, team + s), lambda p, s, team: (team + p, s)]
)
def test_what_a_wrapper_adds_to_the_strings_separates(chat, cache, rewrite):
    def ask(team, key):
        wrapper = Wrapper(SemCache(cache), partial(rewrite, team=team))
        return chat(cache=wrapper, api_key=key).invoke(QUESTION).text

    texts = [ask(*pair) for pair in ("ak", "bk", "aj", "ak")]
    assert texts == [f"Answer number {n}." for n in (1, 2, 3, 1)]
