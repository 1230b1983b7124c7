import asyncio

from tests.admission.cluster import Cluster, Provider


async def test_three_proxies_on_kafka_come_to_share_one_cap_that_the_provider_can_bear(tmp_path, kafka_broker):
    async def the_last_50_calls_kept_to_the_cap():
        [row] = await cluster.get("/v1/caps")
        recent = provider.starts[-50:]
        return row["reason"] and len(recent) == 50 and all(in_flight < min(row["cap"], 6) for _, in_flight in recent)

    no_recovery = "[aimd]\nrecovery_wait_s = 600"
    async with (
        Provider(calls_max=6, call_s=0.03) as provider,
        Cluster(tmp_path, kafka_broker, provider, no_recovery) as cluster,
    ):
        async with cluster.clients(60) as statuses, asyncio.timeout(120):
            while not await the_last_50_calls_kept_to_the_cap():
                await asyncio.sleep(0.2)
        assert set(statuses) == {200, 429}
        assert [cap for _, cap, _ in await cluster.cap_changes()] in ([11, 5, 2, 1][:count] for count in range(1, 5))
