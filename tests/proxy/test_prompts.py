from fleetmeter_producers.proxy.prompts import Attempt, Fingerprints, RecentPrompts


def test_an_attempt_is_remembered_until_ten_minutes_after_its_end(tmp_path):
    fingerprints = Fingerprints(tmp_path)
    for attempt in (Attempt("early", ended_at=0), Attempt("late", ended_at=1), Attempt("running")):
        fingerprints.link(attempt.call_id, attempt, declared_retry=False, now=0)
    fingerprints.forget_old(600)
    retried = [
        fingerprints.link(prompt, Attempt("retry"), declared_retry=True, now=600)
        for prompt in ("early", "late", "running")
    ]
    assert retried == [None, "late", "running"]


def test_a_prompt_is_still_known_after_a_hundred_other_long_ones():
    recent, prompts = RecentPrompts(), [b"%04d" % number * 10_000 for number in range(101)]
    assert {recent.repeated_share("sim", prompt) for prompt in prompts} == {0}
    assert 0.48 < recent.repeated_share("sim", prompts[0] * 2) <= 0.5
