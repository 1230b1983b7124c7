"""A rolling upgrade under load, by the steps in docs/fleet.md: python -m tests.faults.upgrade OLD/bin/fleetmeter"""

import contextlib
import json
import signal
import tempfile
import time
from pathlib import Path

import click

from fleetmeter_core.keys import digest_of
from tests.faults import judge
from tests.faults.clients import LIMIT, NO_COORDINATOR, PER_OUTPUT_TOKEN, SPENT, UNBUDGETED, Clients, Provider
from tests.faults.fleet import PROXIES
from tests.support.books import mint_secret, ndjson, price
from tests.support.processes import FLEETMETER, Daemon, free_port, run, wait_until
from tests.support.services import Broker
from tests.support.sites import Site, kafka_section

_TENANTS = [f"team-{number}" for number in range(200)]
_READY = {"worker": "Worker reading", "api": "The API and the dashboard are at", "proxy": "The proxy is at"}
# A proxy finds the new API with its next heartbeat.
_RECONNECT_S = 1


class Upgrade(contextlib.ExitStack):
    """Two workers, an API and two proxies with keys and budgets, on Kafka."""

    def __init__(self, folder, old):
        super().__init__()
        self._folder, self._old = folder, (old,)

    def start_old_fleet(self):
        self.provider, self._api_port = self.enter_context(Provider()), free_port()
        kafka = kafka_section(self.enter_context(Broker(self._folder / "broker")))
        self.site = Site(self._folder / "ledger", kafka=kafka)
        self._keys = self._fill_old_ledger()
        self._nodes = {name: Site(self._folder / name, kafka=kafka) for name in PROXIES}
        for name, node in self._nodes.items():
            settings = node.folder / "fleetmeter.toml"
            settings.write_text(
                f'node = "{name}"\nedge.url = "http://127.0.0.1:{self._api_port}"\n{settings.read_text()}'
                f'[[upstream]]\nname = "cloud"\nurl = "{self.provider.url}"\nlocality = "remote"\n'
            )
        self._workers = [self._start(self._old, self.site, "worker") for _ in range(2)]
        self._api = self._start(self._old, self.site, "api", "--port", self._api_port)
        self._proxies = {name: self._start_proxy(self._old, name) for name in PROXIES}
        self.clients = Clients(lambda name: self._proxies[name].url, _TENANTS, self._keys)
        self.clients.start()
        self.callback(self.clients.stop)

    def upgrade_workers(self):
        for worker in self._workers:
            _stop(worker)
        self._workers = [self._start(FLEETMETER, self.site, "worker") for _ in self._workers]

    def upgrade_api(self):
        stopped_at_s = time.monotonic()
        _stop(self._api)
        self._api = self._start(FLEETMETER, self.site, "api", "--port", self._api_port)
        self.without_api_s = stopped_at_s, time.monotonic()

    def upgrade_proxy(self, name):
        """Clients move to the new one before the old one stops, as behind a load balancer."""
        old, self._proxies[name] = self._proxies[name], self._start_proxy(FLEETMETER, name)
        self.spend_a_budget()
        _stop(old)

    def spend_a_budget(self):
        """From start to end, so that each mix of old and new is shown to keep one."""
        goal = self.clients.spent_count + 2
        wait_until(lambda: self.clients.spent_count >= goal, "a budget to be spent")

    def finish(self):
        """Stop everything, and return all that is wrong."""
        self.clients.stop()
        daemons = (*self._proxies.values(), self._api, *self._workers)
        for daemon in daemons:
            _stop(daemon)
        self.site.run("worker", "--drain")
        rows, verified = self.site.rows(judge.LIVE_CALLS), self.site.run("verify", check=False)
        return [
            *judge.wrong_calls(rows, self.provider.served, self.clients.answered),
            *judge.passed_budgets(rows, self.clients),
            *(f"Not served: {call}" for call in self.clients.unserved if not self._had_to_refuse(call, rows)),
            *(f"Rejected: {reason}" for reason in self.site.column("SELECT reason FROM rejects")),
            *(daemon.output for daemon in daemons if "Traceback" in daemon.output),
            *([f"verify says: {verified.stdout}{verified.stderr}"] if verified.returncode else []),
        ]

    def _had_to_refuse(self, call, rows):
        if call.why == SPENT:
            return (
                call.tenant != UNBUDGETED and sum(row["cost"] for row in rows if row["tenant"] == call.tenant) >= LIMIT
            )
        since_s, until_s = self.without_api_s
        is_meanwhile = since_s < call.ended_at_s and call.began_at_s < until_s + _RECONNECT_S
        return call.why == NO_COORDINATOR and call.tenant != UNBUDGETED and is_meanwhile

    def _fill_old_ledger(self):
        events = [price(provider="cloud", model="sim", per_million_output=str(PER_OUTPUT_TOKEN * 10**6))]
        events += ({"type": "budget", "tenant": tenant, "limit": str(LIMIT)} for tenant in _TENANTS)
        secrets = {}
        for tenant in (*_TENANTS, UNBUDGETED, None):
            key_id, secrets[tenant] = mint_secret()
            holder = {"role": "tenant", "tenant": tenant} if tenant else {"role": "node"}
            events.append({"type": "key", "id": key_id, "digest": digest_of(secrets[tenant].encode()), **holder})
        (self.site.folder / "changes.ndjson").write_bytes(ndjson(*events))
        for command in (("import", "changes.ndjson"), ("worker", "--drain")):
            run(*self._old, *command, cwd=self.site.folder)
        return secrets

    def _start(self, program, site, role, *options):
        daemon = Daemon(*program, role, *options, cwd=site.folder, env={"FLEETMETER_NODE_KEY": self._keys[None]})
        self.enter_context(daemon)
        daemon.wait_for_output(_READY[role])
        return daemon

    def _start_proxy(self, program, name):
        proxy = self._start(program, self._nodes[name], "proxy", "--port", port := free_port())
        proxy.url = f"http://127.0.0.1:{port}"
        proxy.wait_for_url(f"{proxy.url}/healthz")
        return proxy


def _stop(daemon):
    assert daemon.stop(signal.SIGTERM) == 0, daemon.output


@click.command()
@click.argument("old", type=click.Path(exists=True, dir_okay=False, resolve_path=True))
def main(old):
    """Upgrade from OLD. Fail if a call is lost, or refused for any cause but its budget or the stop of the API."""
    with tempfile.TemporaryDirectory(prefix="fleetmeter-upgrade-") as folder, Upgrade(Path(folder), old) as fleet:
        fleet.start_old_fleet()
        for step, *arguments in (
            (fleet.upgrade_workers,),
            (fleet.upgrade_api,),
            *((fleet.upgrade_proxy, name) for name in PROXIES),
        ):
            fleet.spend_a_budget()
            click.echo(" ".join([step.__name__, *arguments]))
            step(*arguments)
        fleet.spend_a_budget()
        wrongs, (since_s, until_s), clients = fleet.finish(), fleet.without_api_s, fleet.clients
        report = (
            f"{len(clients.answered):,} calls were served, and spent {clients.spent_count} budgets. "
            f"There was no API for {until_s - since_s:.1f} s. Not served: {json.dumps(clients.refusals())}."
        )
        assert not wrongs, "\n".join([f"Wrong: {report}", *wrongs])
    click.echo(f"Right: {report}")


if __name__ == "__main__":
    main()
