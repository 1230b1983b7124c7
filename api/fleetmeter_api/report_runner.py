"""Reports run on threads of their own, a few at a time, so that none holds up events or a budget check."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import duckdb
from fastapi import HTTPException

from fleetmeter_core.settings.api import ApiSettings
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.reports.reader import Database, Reader, TooLarge

WAITING_REPORTS_MAX = 256

_STOP_INTERVAL_S = 0.05


class ReportRunner:
    def __init__(self, ledger: Ledger, limits: ApiSettings) -> None:
        self._database = Database(ledger, memory_mb_max=limits.report_memory_mb_max, rows_max=limits.report_rows_max)
        self._threads = ThreadPoolExecutor(limits.reports_at_once, "report")
        self._timeout_s = limits.report_timeout_s
        self._admitted_max = limits.reports_at_once + WAITING_REPORTS_MAX
        self._admitted = 0

    async def run[Result](self, work: Callable[[Reader], Result]) -> Result:
        """The time limit covers the wait for a thread."""
        if self._admitted >= self._admitted_max:
            raise _busy()
        job = _Job(self._database, work)
        queued = self._threads.submit(job.run)
        ended = asyncio.wrap_future(queued)
        self._admitted += 1
        try:
            if (await asyncio.wait([ended], timeout=self._timeout_s))[0]:
                return ended.result()
            if queued.cancel():
                raise _busy()
            raise TooLarge(f"The report was stopped after {self._timeout_s:g} s")
        finally:
            queued.cancel()
            self._wind_up(job, ended)

    def _wind_up[Result](self, job: _Job[Result], ended: asyncio.Future[Result]) -> None:
        """The refusal does not wait for this, since a report stops only when the step that it is in has ended."""
        if ended.done():
            self._admitted -= 1
            if not ended.cancelled():
                ended.exception()
        else:
            job.stop()
            asyncio.get_running_loop().call_later(_STOP_INTERVAL_S, self._wind_up, job, ended)


class _Job[Result]:
    def __init__(self, database: Database, work: Callable[[Reader], Result]) -> None:
        self._database = database
        self._work = work
        self._reader: Reader | None = None

    def run(self) -> Result:
        with Reader(self._database) as self._reader:
            try:
                return self._work(self._reader)
            except duckdb.OutOfMemoryException:
                raise TooLarge("The report needs more memory than the API allows") from None

    def stop(self) -> None:
        if self._reader:
            # The report may have just ended, and closed its connection.
            with contextlib.suppress(duckdb.ConnectionException):
                self._reader.stop()


def _busy() -> HTTPException:
    return HTTPException(429, "Too many reports are waiting. Ask again in a moment.", {"Retry-After": "1"})
