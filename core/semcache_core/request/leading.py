"""Of identical requests, one leads and calls the model. The others wait for its answer."""

from semcache_core._runtime.single_flight import SingleFlight
from semcache_core._runtime.steps import Steps
from semcache_core.state.turn import Turn
from semcache_core.stores.access import Access


class Leading:
    def __init__(self, access: Access, seconds: float) -> None:
        self._access, self._flights = access, SingleFlight(seconds)

    def in_process(self, turn: Turn) -> Steps[None]:
        """Get the lease, or wait for the request that has it."""
        turn.lease = yield from self._flights.join(turn.key)

    def in_fleet(self, turn: Turn) -> Steps[None]:
        """The same among processes, for a request that has its own process's lease."""
        if turn.lease and (claims := self._access.claims(turn.key)):
            may_wait = self._flights.is_only(turn.lease)
            turn.unclaim = yield from claims.join(
                turn.key, turn.lease.ends, turn.deadline, may_wait=may_wait
            )

    def release(self, turn: Turn | None) -> None:
        if turn and turn.lease:
            self._flights.release(turn.lease)
        if turn and (unclaim := turn.unclaim):
            if turn.written:  # other processes read only what has landed
                turn.written.add_done_callback(lambda _: unclaim())
            else:
                unclaim()
