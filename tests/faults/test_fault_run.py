import pytest

from tests.faults.run import fault_run


@pytest.mark.parametrize(
    ("kafka", "fault_count"), [pytest.param(False, 8, id="embedded"), pytest.param(True, 10, id="kafka")]
)
def test_every_call_counts_once_through_one_fault_of_each_kind(tmp_path, kafka, fault_count):
    """The run asserts as it goes. Its full form is `python -m tests.faults`."""
    report = fault_run(tmp_path, kafka=kafka, call_count=20_000, fault_count=fault_count, seed=1, log=print)
    assert report.startswith("Right: 20,000 generated calls")
