"""What a worker logs about its batches. Nobody else sees what became of a record in a spool or in Kafka."""

import logging
import math
import time

from fleetmeter_core.events.fields import CLOCK_LEAD_MAX
from fleetmeter_core.text import counted
from fleetmeter_streams.pipeline import Result

REPEAT_AFTER_S = 60
_NODES_NAMED_MAX = 10

log = logging.getLogger(__name__)


class Notices:
    """Logs each kind of trouble at once, and then once a minute for as long as it lasts."""

    def __init__(self) -> None:
        self._logged_at_s: dict[str, float] = {}

    def log(self, result: Result) -> None:
        if result.nodes_ahead and self._is_due("clock"):
            log.warning(
                "The clock of %s is over %d days ahead of this worker's. Its calls are billed as they are dated.",
                ", ".join(map(repr, result.nodes_ahead[:_NODES_NAMED_MAX])),
                CLOCK_LEAD_MAX.days,
            )
        # A reject with no record is a gap in a log, which the runner that found it reports.
        rejects = [reject for reject in result.rejects if reject.record is not None]
        if rejects and self._is_due("rejects"):
            first = rejects[0]
            log.warning(
                "%s went to `rejects`, such as %s: %r.", counted(len(rejects), "line"), first.origin, first.reason
            )

    def _is_due(self, trouble: str) -> bool:
        now_s = time.monotonic()
        if due := now_s - self._logged_at_s.get(trouble, -math.inf) >= REPEAT_AFTER_S:
            self._logged_at_s[trouble] = now_s
        return due
