"""What the cache raises. Faults during a request are misses, not exceptions."""


class SetupError(ValueError):
    """An option or a store that cannot work. The message names the fix."""


class StoreError(RuntimeError):
    """A change that had to reach the store, such as an invalidation, did not."""


class Bypass(Exception):
    """Inside the cache: this request or answer is not for it, for the reason given."""


class Fault(Exception):
    """Inside the cache: a part of it failed. The message holds no text of the request."""
