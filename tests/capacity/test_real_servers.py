"""Calls through the real proxy to real servers, and what the reports then make of them."""

import asyncio

import aiohttp

from fleetmeter_core.settings.proxy import Upstream
from fleetmeter_producers.probe import Limits, Probe
from fleetmeter_producers.probe.prompts import STORY, fresh_prompt
from fleetmeter_streams.embedded import drain
from fleetmeter_transport.spool import spool_partitions
from tests.capacity.reports import diagnosed, retried
from tests.support.books import Books
from tests.support.proxies import RunningProxy


def post(session, proxy, prompt, tokens, **headers):
    body = {"model": "smol", "messages": [{"role": "user", "content": prompt}], "stream": True}
    body |= {"max_tokens": tokens, "ignore_eos": True}
    return session.post(f"{proxy.url}/v1/chat/completions", json=body, headers=headers, raise_for_status=True)


async def complete(*arguments, **headers):
    async with post(*arguments, **headers) as answer:
        await answer.read()


def stored(folder):
    books = Books(folder)
    drain(books.step, lambda: spool_partitions(books.settings.spool_dir))
    return books


async def test_six_calls_let_through_to_four_slots_are_oversubscribed(tmp_path, llama_server):
    # The proxy sends an upstream no more calls than it has slots, so it takes the same server listed twice.
    twice = [{"url": llama_server, "slots": 6}] * 2
    async with RunningProxy(tmp_path, *twice) as proxy, aiohttp.ClientSession() as session:
        await asyncio.gather(*(complete(session, proxy, STORY, 32) for _ in range(6)))
        await proxy.recorded(6)
    [row] = diagnosed(stored(tmp_path))
    assert (row["verdict"], row["recommended_slots"]) == ("oversubscribed", 4)


async def test_on_ollama_reuse_is_estimated_from_the_first_token(tmp_path, ollama_server):
    prompt = fresh_prompt(400)
    async with RunningProxy(tmp_path, ollama_server) as proxy, aiohttp.ClientSession() as session:
        async with post(session, proxy, prompt, 500) as answer:
            await answer.content.readline()
            answer.close()
        await proxy.recorded(1)
        await complete(session, proxy, prompt, 4, **{"x-stainless-retry-count": "1"})
        assert "cached_tokens" not in (await proxy.recorded(2))[1]
    [row] = retried(stored(tmp_path))
    assert (row["retries"], row["estimated"]) == (1, True)
    assert row["retry_prompt_tokens"] > 400
    assert row["reprocessed_share"] < 0.7


async def test_a_probe_of_llama_cpp_finds_its_slots_and_its_cache(llama_server):
    limits = Limits(seconds=200, concurrency=2, prompt_tokens=64)
    profile = await Probe(Upstream(name="llama", url=llama_server), None, limits, lambda step, done: None).run()
    assert (profile.model, [level.concurrency for level in profile.levels]) == ("smol", [1, 2])
    assert profile.retry.estimated is False
    assert profile.retry.reprocessed_tokens < profile.retry.prompt_tokens
