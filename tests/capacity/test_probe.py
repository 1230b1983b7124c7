import json

import pytest

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.capacity import Profile
from fleetmeter_core.settings.proxy import Upstream
from fleetmeter_core.work import work_of
from fleetmeter_producers.probe import Limits, Probe
from fleetmeter_producers.probe.speeds import Trial, drags, level_of, rates_of
from fleetmeter_producers.sampler import servers
from fleetmeter_producers.sampler.scrape import parse
from fleetmeter_producers.simulated import ServerProfile, SimulatedServer
from tests.capacity.batching import H100
from tests.support.books import Books
from tests.support.processes import fleetmeter, free_port
from tests.support.proxies import in_background

# The simulated server is quick, so short prompts end a probe long before its time is up.
QUICK = Limits(seconds=120, prompt_tokens=1500)


def probe(url, model=None, limits=QUICK, **upstream):
    return Probe(Upstream(name="probed", url=url, **upstream), model, limits, lambda step, done: None)


async def test_it_finds_the_speeds_at_rising_concurrency_and_sends_no_more_than_the_slots():
    async with SimulatedServer(ServerProfile(slots=6, decode_tps=5000, slowdown=0.25)) as server:
        profile = await probe(server.url).run()
    assert server.in_flight_max == 6
    assert [level.concurrency for level in profile.levels] == [1, 2, 4, 6]
    # These come from the server's own timings. The calls of a level do not begin at quite the same moment.
    assert profile.levels[0].decode_tps == pytest.approx(5000, rel=0.01)
    assert 5000 / 2.25 * 0.99 <= profile.levels[-1].decode_tps < 5000
    assert 1000 < profile.prompt_tokens_max <= 1500


def test_trials_of_a_server_that_batches_give_back_its_own_rates():
    def trial(prompt_tokens, together=1):
        step_s = H100.step_s + together * (H100.step_s_per_call + H100.context_s * (prompt_tokens + 50))
        token_s = H100.token_s + H100.attention_s * prompt_tokens / 2
        return Trial(work_of(prompt_tokens, 0, 100), 1 / token_s / together, 1 / step_s)

    rates = rates_of(trial(6000), *drags(trial(6000), trial(30_000)))
    true = (H100.step_s + H100.step_s_per_call, H100.token_s, H100.attention_s, H100.context_s)
    assert rates == pytest.approx(true)
    level = level_of(32, trial(2000, together=32), rates)
    assert (1 / level.prompt_tps, 1 / level.decode_tps) == pytest.approx(
        (32 * H100.token_s, H100.step_s + 32 * H100.step_s_per_call), rel=1e-4
    )


async def test_a_server_without_a_cache_does_its_whole_prompt_again():
    async with SimulatedServer(ServerProfile(slots=1, cached_prompts=0)) as server:
        trial = (await probe(server.url).run()).retry
    assert (trial.reprocessed_tokens, trial.estimated) == (trial.prompt_tokens, False)


async def test_the_profile_has_the_servers_kv_cache_and_cards(monkeypatch):
    published = b'sglang:max_total_num_tokens{model_name="sim"} 380000\n'
    monkeypatch.setattr(servers, "scrape", lambda url, names, **options: parse(published, names))
    async with SimulatedServer(ServerProfile(slots=1)) as server:
        profile = await probe(server.url, gpus=2).run()
    assert (profile.kv_cache_tokens, profile.gpus) == (380_000, 2)


async def test_a_server_that_is_too_slow_ends_at_the_limit():
    async with SimulatedServer(ServerProfile(decode_tps=0.01)) as server:
        with pytest.raises(FleetmeterError, match=r"gave no speeds in 0\.2 s"):
            await probe(server.url, limits=Limits(seconds=0.2)).run()


@pytest.mark.parametrize(
    ("profile", "model", "message"),
    [
        (ServerProfile(models=("a", "b")), None, "lists 'a', 'b'. Choose one with --model"),
        (ServerProfile(), "absent", "lists 'sim'"),
        (ServerProfile(api_key="secret"), None, "answered a call with 401: .*Wrong key"),
    ],
)
async def test_what_stands_in_the_way_is_named(profile, model, message):
    async with SimulatedServer(profile) as server:
        with pytest.raises(FleetmeterError, match=message):
            await probe(server.url, model).run()


async def test_a_closed_port_is_named():
    with pytest.raises(FleetmeterError, match=r"Cannot probe .*: connection refused"):
        await probe(f"http://127.0.0.1:{free_port()}").run()


def test_the_command_stores_the_profile_of_the_configured_upstream(tmp_path):
    with in_background(SimulatedServer(ServerProfile(slots=2, api_key="secret"))) as server:
        upstream = f'name = "a"\nurl = "{server.url}/v1"\nhardware = "H200"\nnode = "gpu-7"\napi_key_env = "KEY"'
        (tmp_path / "fleetmeter.toml").write_text(f"[[upstream]]\n{upstream}\n")
        options = ("--quantization", "FP8", "--prompt-tokens", 500, "--format", "json")
        done = fleetmeter("probe", server.url, *options, cwd=tmp_path, env={"KEY": "secret"})
    assert [row["concurrency"] for row in json.loads(done.stdout)] == [1, 2]
    [stored] = Books(tmp_path / "fleetmeter-data").snapshot().controls(Profile)
    assert (stored.model, stored.hardware, stored.quantization, stored.node) == ("sim", "H200", "FP8", "gpu-7")


def test_the_command_sends_nothing_to_a_remote_provider(tmp_path):
    with in_background(SimulatedServer()) as server:
        (tmp_path / "fleetmeter.toml").write_text(
            f'[[upstream]]\nname = "a"\nurl = "{server.url}"\nlocality = "remote"'
        )
        done = fleetmeter("probe", server.url, cwd=tmp_path, check=False)
    assert (done.returncode, server.in_flight_max) == (1, 0)
    assert "would be billed" in done.stderr
