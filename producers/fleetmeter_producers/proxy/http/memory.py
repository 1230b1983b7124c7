"""The cap on the request bodies that the proxy holds at once."""

from collections import Counter

from fleetmeter_core.refusal import Refusal
from fleetmeter_core.settings.proxy import ProxySettings


class RequestMemory:
    def __init__(self, settings: ProxySettings) -> None:
        self.settings = settings
        self.held_bytes = 0
        self._by_tenant: Counter[str] = Counter()

    def take(self, tenant: str, size: int) -> None:
        # A request of the largest size always fits by itself.
        total_max = max(self.settings.held_bytes_max, self.settings.request_bytes_max)
        tenant_max = max(total_max * self.settings.tenant_held_percent // 100, self.settings.request_bytes_max)
        if self._by_tenant[tenant] + size > tenant_max:
            message = (
                f"The waiting requests of tenant {tenant} may hold {tenant_max} bytes together. Try again shortly."
            )
            raise Refusal(429, "tenant_memory_full", message, retry_after_s=1)
        if self.held_bytes + size > total_max:
            message = f"The proxy's waiting requests may hold {total_max} bytes together. Try again shortly."
            raise Refusal(503, "memory_full", message, retry_after_s=1)
        self._by_tenant[tenant] += size
        self.held_bytes += size

    def give_back(self, tenant: str, size: int) -> None:
        self.held_bytes -= size
        self._by_tenant[tenant] -= size
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]
