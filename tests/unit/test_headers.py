import pytest

from semcache_core.request.keys import lasting_headers


@pytest.mark.parametrize(
    "name",
    "Authorization Cookie Accept-Language Content-Language X-Tenant Trace-Owner Anthropic-Beta "
    "Connection-Profile X-Requester-Id".split(),
)
def test_a_header_that_may_choose_the_answer_counts(name):
    assert lasting_headers({name: "a"}) != lasting_headers({name: "b"})


@pytest.mark.parametrize(
    "name",
    "Accept Accept-Encoding Content-Length User-Agent Cache-Control X-Stainless-Retry-Count "
    "traceparent X-Request-ID X-Amzn-Trace-Id x-ms-client-request-id X-Amz-Date X-Signature "
    "amz-sdk-invocation-id Idempotency-Key".split(),
)
def test_tracing_transport_and_signatures_do_not(name):
    assert lasting_headers({name: "a"}) == {}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("Authorization", "AWS4-HMAC-SHA256 Credential={0}/{1}/eu/bedrock, Signature={1}"),
        ("Signature-Input", 'sig=("@path");created={1};keyid="{0}"'),
    ],
)
def test_a_signed_request_counts_by_who_signed_it(name, form):
    first, later, other = (
        lasting_headers({name: form.format(*parts)}) for parts in [("a", 1), ("a", 2), ("b", 1)]
    )
    assert first == later != other


def test_only_the_callers_own_cookies_count():
    assert lasting_headers({"Cookie": "route=7"}, ["route=7"]) == {}
    sent = lasting_headers({"Cookie": "route=7; session=a"}, ["route=7"])
    assert sent == lasting_headers({"cookie": "session=a"})
