"""Which HTTP headers, and which parts of them, can change a model's answer."""

import re
from collections.abc import Collection, Mapping

# Any other header may choose an account, a route or a language.
_PASSING = re.compile(
    r"""
    # transport
      accept(-encoding|-charset)? | content-(type|length|encoding) | transfer-encoding | te | expect
    | connection | keep-alive | cache-control | pragma | (x-)?idempotency-key | x-server-timeout
    | (x-(ms|amz)-)?user-?agent | x-stainless-.* | x-goog-api-client | amz-sdk-.*
    # tracing
    | traceparent | tracestate | baggage | b3 | newrelic | sentry-trace | langsmith-trace
    | x-(b3|datadog)-.* | x-cloud-trace-context | (.*-)?(request|correlation|trace|span)-?id
    # what a signature is made over
    | (x-((amz|ms)-)?)?(date|timestamp|nonce|content-sha256) | (content-)?digest
    | content-md5 | dpop
    """,
    re.VERBOSE,
)
_SIGNATURE = re.compile(r"(x-(.*-)?)?signature(-input)?")
_SIGNER = re.compile(r'^AWS4-\S+ Credential=([^/]+)/|\bkeyid="([^"]+)"', re.IGNORECASE)


def lasting_headers(
    headers: Mapping[str, object], set_by_server: Collection[str] = ()
) -> dict[str, object]:
    """`set_by_server` holds the cookies, as "name=value", that came in the server's replies."""
    lasting: dict[str, object] = {}
    for name, value in ((name.lower(), value) for name, value in headers.items()):
        signature = _SIGNATURE.fullmatch(name)
        if name == "cookie":
            if cookies := {c.strip() for c in str(value).split(";")} - {"", *set_by_server}:
                lasting[name] = sorted(cookies)
        elif (signature or name == "authorization") and (signer := _SIGNER.search(str(value))):
            lasting[name] = signer[1] or signer[2]  # who signed counts, the signature does not
        elif not (signature or _PASSING.fullmatch(name)):
            lasting[name] = value
    return lasting


def control_in(headers: Mapping[str, object]) -> dict[str, object]:
    """The options of `control` that a `Cache-Control` header asks for."""
    value = next((str(headers[name]) for name in headers if name.lower() == "cache-control"), "")
    parts = (directive.partition("=") for directive in value.lower().split(","))
    asked = {name.strip(): argument.strip(' "') for name, _, argument in parts}
    if "no-store" in asked:
        return {"skip": True}
    # As in HTTP, an age that cannot be read makes every entry too old.
    age = re.fullmatch(r"0*[1-9][0-9]{0,17}", asked.get("max-age", ""))
    if "no-cache" in asked or ("max-age" in asked and not age):
        return {"refresh": True}
    return {"max_age": int(age[0])} if age else {}
