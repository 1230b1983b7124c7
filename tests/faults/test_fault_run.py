import pytest

from tests.faults.run import fault_run


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kafka", [False, True], ids=["embedded", "kafka"])
def test_every_call_counts_once_and_budgets_hold_through_one_fault_of_each_kind(tmp_path, kafka):
    """The run asserts for itself. Its full form is `python -m tests.faults`."""
    report = fault_run(tmp_path, kafka=kafka, call_count=5000, fault_count=0, seed=1, log=print)
    assert report.startswith("Right: 5,000 generated calls")
