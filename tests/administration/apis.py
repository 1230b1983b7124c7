"""An API in the test's process, as the holders of keys see it."""

import contextlib

from fastapi.testclient import TestClient

from fleetmeter_api.app import create_app


class Asker:
    def __init__(self, client, secret):
        self.client, self.secret = client, secret
        self.id = secret[:13]

    def __call__(self, route, status=200, *, once=None, file=None, **fields):
        """`route` is a method and a path. `once` is the Idempotency-Key."""
        reply = self.send(route, once=once, file=file, **fields)
        assert reply.status_code == status, reply.text
        return reply.json() if status == 200 else reply.json()["detail"]

    def send(self, route, *, once=None, file=None, **fields):
        method, path = route.split()
        headers = {"Authorization": f"Bearer {self.secret}"} | ({"Idempotency-Key": once} if once else {})
        in_query = method in ("GET", "DELETE") or file is not None
        values = {"params": fields, "content": file} if in_query else {"json": fields}
        return self.client.request(method, path, headers=headers, **values)

    def holder_of(self, made):
        return Asker(self.client, made["secret"])

    def new(self, **fields):
        """The holder of a new key."""
        return self.holder_of(self("POST /v1/keys", **fields))


@contextlib.contextmanager
def serving(settings, secret):
    with TestClient(create_app(settings), base_url="http://127.0.0.1") as client:
        yield Asker(client, secret)
