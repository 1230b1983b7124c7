"""The private parts of Faust, aiokafka and uvicorn that Fleetmeter uses. An upgrade that drops one fails here."""

import ast
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# For each of our modules: the library's module, and the names in it that we use or override.
USED = {
    "fleetmeter_streams.kafka.faust_driver": {
        "aiokafka.consumer.consumer": "_coordinator _fetcher",
        "aiokafka.consumer.fetcher": (
            "_aborted_transactions _partition_records _prefetch_backoff _records _records_iterator"
        ),
        "aiokafka.consumer.group_coordinator": "_pending_exception",
        "faust.transport.consumer": "_getmany _new_consumer_thread _read_offset _to_message",
        "faust.transport.drivers.aiokafka": "_create_consumer",
    },
    "fleetmeter_transport.kafka.topic": {"aiokafka.producer.producer": "_closed _sender"},
    # These have no underscore, but uvicorn does not document them.
    "fleetmeter_api.server": {
        "uvicorn.protocols.http.httptools_impl": "data_received on_body on_headers_complete",
        "uvicorn.server": "main_loop on_tick startup",
    },
}
PAIRS = [(library, name) for uses in USED.values() for library, names in uses.items() for name in names.split()]


def source_of(module):
    return inspect.getsource(importlib.import_module(module))


@pytest.mark.parametrize(("library", "name"), PAIRS)
def test_the_library_still_has_it(library, name):
    assert re.search(rf"def {name}\(|self\.{name}(: .*)? = ", source_of(library))


@pytest.mark.parametrize("module", USED)
def test_no_other_private_name_is_used(module):
    """A private name is ours if the module both defines it and uses it on `self`."""
    nodes = list(ast.walk(ast.parse(source_of(module))))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    on_self = [node for node in attributes if isinstance(node.value, ast.Name) and node.value.id == "self"]
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    methods = {item.name for node in classes for item in node.body if hasattr(item, "name")}
    assigned = {node.attr for node in on_self if isinstance(node.ctx, ast.Store)}
    ours = assigned | (methods & {node.attr for node in on_self if node.attr in methods})
    private = {name for name in methods | {node.attr for node in attributes} if re.match(r"_[a-z]", name)}
    listed = {name for names in USED[module].values() for name in names.split() if name.startswith("_")}
    assert private - ours == listed


@pytest.mark.parametrize("package", ["aiokafka", "faust-streaming", "mode-streaming", "uvicorn"])
def test_its_version_has_an_upper_bound(package):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [requirement] = [line for line in dependencies if line.startswith(package)]
    assert re.search(r"==|<0\.\d+$", requirement)
