from datetime import UTC, datetime, timedelta

from prometheus_client.parser import text_string_to_metric_families

from tests.support.books import call, price


def test_the_months_spend_and_tokens_add_up_under_a_bounded_number_of_tenants(admin, books):
    now = datetime.now(UTC)
    calls = [call(tenant=f"team-{n}", input_tokens=n * 1_000_000, output_tokens=1, ended_at=now) for n in range(1, 151)]
    last_month = call(tenant="team-150", input_tokens=5, ended_at=now - timedelta(days=32))
    books.store(price(per_million_input="2", per_million_output="0"), *calls, last_month)
    families = {family.name: family for family in text_string_to_metric_families(admin.send("GET /metrics").text)}

    cost = {sample.labels["tenant"]: sample.value for sample in families["fleetmeter_tenant_cost"].samples}
    assert len(cost) == 101
    assert (cost["team-150"], cost["team-51"], cost["(other)"]) == (300, 102, 2 * sum(range(1, 51)))
    tokens = families["fleetmeter_tenant_tokens"].samples
    assert sum(sample.value for sample in tokens if sample.labels["kind"] == "input") == 11_325_000_000
    assert sum(sample.value for sample in families["fleetmeter_tenant_calls"].samples) == 150
