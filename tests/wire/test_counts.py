"""The same rules for every format, for usage that is absent, zero, partial, named otherwise or at odds with itself."""

import pytest

from tests.wire.documented import CHAT, DONE, MESSAGES, RESPONSES, chat_usage, chunk
from tests.wire.metered import metered, reply_with

EXACT, ESTIMATED = False, True
STORY = " ".join(["the"] * 200)


def tokens(call):
    return call.input_tokens, call.cached_tokens, call.output_tokens, call.tokens_estimated


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
class TestInEveryFormat:
    @pytest.mark.parametrize(
        ("usage", "expected"),
        [
            pytest.param(None, (101, None, 1, ESTIMATED), id="absent"),
            pytest.param(chat_usage(0, 0, total_tokens=0), (101, None, 1, ESTIMATED), id="zeros"),
            pytest.param(chat_usage(0, 12), (101, None, 12, ESTIMATED), id="no input"),
            pytest.param(chat_usage(35, 0), (35, None, 1, ESTIMATED), id="no output, though some came"),
            pytest.param(chat_usage(-35, "many"), (101, None, 1, ESTIMATED), id="no numbers"),
            pytest.param({"prompt_tokens": 35, "total_tokens": 47}, (35, None, 12, EXACT), id="input and total"),
            pytest.param({"completion_tokens": 12, "total_tokens": 47}, (35, None, 12, EXACT), id="output and total"),
            pytest.param({"total_tokens": 500}, (101, None, 399, ESTIMATED), id="only a total"),
            pytest.param({"input_tokens": 35, "output_tokens": 12}, (35, None, 12, EXACT), id="the other names"),
            pytest.param(chat_usage(35, 12, total_tokens=126), (35, None, 91, ESTIMATED), id="Gemini's reasoning"),
            pytest.param(chat_usage(35, 12, total_tokens=40), (35, None, 12, ESTIMATED), id="too small a total"),
            pytest.param(
                chat_usage(35, 12, total_tokens=126, completion_tokens_details={"reasoning_tokens": 79}),
                (35, None, 91, EXACT),
                id="xAI's reasoning",
            ),
            pytest.param(chat_usage(35, 12, reasoning_tokens=79), (35, None, 91, ESTIMATED), id="reasoning apart"),
            pytest.param(
                chat_usage(17_903, 5, prompt_cache_hit_tokens=17_817), (17_903, 17_817, 5, EXACT), id="DeepSeek's cache"
            ),
            pytest.param(
                chat_usage(35, 12, total_tokens=47, reasoning_tokens=9, citation_tokens=500),
                (35, None, 21, EXACT),
                id="Perplexity's reasoning",
            ),
            pytest.param(chat_usage(152, 5, num_cached_tokens=151), (152, 151, 5, EXACT), id="Mistral's cache"),
            pytest.param(chat_usage(152, 5, cached_tokens=151), (152, 151, 5, EXACT), id="Moonshot's cache"),
            pytest.param(
                chat_usage(152, 5, total_tokens=157, cache_read_input_tokens=100),
                (152, 100, 5, EXACT),
                id="LiteLLM's cache, within the prompt",
            ),
            pytest.param(
                chat_usage(152, 5, total_tokens=257, cache_read_input_tokens=100),
                (252, 100, 5, EXACT),
                id="a cache that only the total includes",
            ),
            pytest.param(
                {"input_tokens": 152, "output_tokens": 5, "total_tokens": 157, "cache_read_input_tokens": 100},
                (252, 100, 5, EXACT),
                id="a cache that the total leaves out",
            ),
            pytest.param(chat_usage(5, 5, cached_tokens=900), (905, 900, 5, ESTIMATED), id="more cache than prompt"),
        ],
    )
    def test_usage(self, path, streamed, usage, expected):
        assert tokens(metered(path, reply_with(path, usage, streamed=streamed))) == expected

    @pytest.mark.parametrize(("counted", "is_believed"), [(1, False), (50, False), (150, True), (5000, True)])
    def test_a_count_far_below_the_words_that_came_is_not_believed(self, path, streamed, counted, is_believed):
        call = metered(path, reply_with(path, chat_usage(35, counted), streamed=streamed, text=STORY))
        assert call.output_tokens == (counted if is_believed else pytest.approx(200, abs=1))
        assert call.tokens_estimated != is_believed


@pytest.mark.parametrize("text", [" " * 4000, "=" * 4000, "data:image/png;base64," + "A" * 4000])
def test_long_text_without_words_may_be_few_tokens(text):
    call = metered(CHAT, reply_with(CHAT, chat_usage(35, 40), streamed=False, text=text))
    assert tokens(call) == (35, None, 40, EXACT)


def test_an_echoed_prompt_is_no_output():
    reply = {"choices": [{"text": STORY, "finish_reason": "length"}], "usage": chat_usage(200, 0)}
    assert tokens(metered("/v1/completions", reply, echo=True)) == (200, None, 0, EXACT)


@pytest.mark.parametrize(
    ("closing", "expected"),
    [
        pytest.param((0, 0, 100), (52_000, 50_000, 100, EXACT), id="zeros"),
        pytest.param((2000, 0, 100), (52_000, 50_000, 100, EXACT), id="a zero for the cache"),
        pytest.param((0, 52_000, 100), (52_000, 52_000, 100, EXACT), id="all turns out to be cached"),
        pytest.param((9000, 50_000, 100), (59_000, 50_000, 100, EXACT), id="a tool has added input"),
        pytest.param((0, 0, 0), (52_000, 50_000, 3, ESTIMATED), id="the opening count is not the output"),
    ],
)
def test_the_closing_event_of_messages(closing, expected):
    names = ("input_tokens", "cache_read_input_tokens", "output_tokens")
    events = reply_with(MESSAGES, dict(zip(names, (2000, 50_000, 1), strict=True)), streamed=True, text="a b c")
    events[-2]["usage"] = dict(zip(names, closing, strict=True))
    assert tokens(metered(MESSAGES, events)) == expected


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param([chunk("stop") | {"x_groq": {"usage": chat_usage(35, 12)}}], id="Groq"),
        pytest.param([{"choices": [{"finish_reason": "stop", "usage": chat_usage(35, 12)}]}], id="Moonshot"),
        pytest.param([chunk("stop", usage=chat_usage(35, 12)), {"usage": chat_usage(35, 12)}], id="repeated"),
        pytest.param([chunk("stop", usage=chat_usage(35, 12)), {"usage": chat_usage(0, 0)}], id="then zeros"),
        pytest.param(
            [{"usage": {"prompt_tokens": 35}}, chunk("stop", usage={"completion_tokens": 12})], id="in halves"
        ),
    ],
)
def test_where_a_stream_of_chat_has_its_usage(ending):
    assert tokens(metered(CHAT, [chunk(content="Hi"), *ending, DONE])) == (35, None, 12, EXACT)


def llama_cpp_counts(prompt_tokens, completion_tokens):
    timings = {"cache_n": 0, "prompt_n": prompt_tokens, "predicted_n": completion_tokens}
    return {"usage": chat_usage(prompt_tokens, completion_tokens), "timings": timings}


def finished(index, reason="length"):
    return {"index": index, "text": "Hi", "finish_reason": reason}


def test_each_prompt_of_a_stream_from_llama_cpp_is_counted():
    events = [{"choices": [finished(index)]} | llama_cpp_counts(size, 6) for index, size in enumerate((2, 6, 1))]
    assert tokens(metered("/v1/completions", [*events, DONE], prompt=["a", "b", "c"])) == (9, 0, 18, EXACT)


def test_a_whole_reply_that_counts_one_choice_of_four_is_scaled():
    reply = {"choices": [finished(index) for index in range(4)]} | llama_cpp_counts(32, 6)
    assert tokens(metered("/v1/completions", reply, n=4)) == (128, 0, 24, ESTIMATED)


def test_a_short_first_prompt_does_not_stand_for_a_long_second():
    reply = {"choices": [finished(0), finished(1)]} | llama_cpp_counts(1, 6)
    assert metered("/v1/completions", reply, prompt=["a", STORY]).input_tokens >= 200


def test_a_whole_reply_that_counts_all_choices_is_not_scaled():
    reply = {"choices": [finished(index) for index in range(4)], "usage": chat_usage(32, 24)}
    assert tokens(metered("/v1/completions", reply, n=4)) == (32, None, 24, EXACT)
