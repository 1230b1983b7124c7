-- All the calls of a row had the same rates. The keys from `epoch_us` on are each the last break that the call reached.
WITH keyed AS (
    SELECT
        tenant,
        provider,
        model,
        {labels}{stretch} AS stretch_us,
        {node} AS priced_node,
        {served} AND cost IS NOT NULL AS charged,
        locality,
        tokens_estimated,
        service_tier,
        region,
        served_model,
        advisor_model,
        reported_cost IS NOT NULL AS reports_cost,
        reported_cost IS NOT NULL AND input_tokens IS NULL AND output_tokens IS NULL AS reports_only_cost,
        {epoch} AS epoch_us,
        {minute} AS minute_of_week,
        {tier} AS tier,
        {advisor_tier} AS advisor_tier,
        summed_calls, summed_microseconds, sent_at, ended_at, cost, quantities, outcome,
        input_tokens, cached_tokens, cache_write_tokens, output_tokens, reasoning_tokens
    FROM {call}
    WHERE {in_range}
)
SELECT
    * EXCLUDE (
        summed_calls, summed_microseconds, sent_at, ended_at, cost, quantities, outcome,
        input_tokens, cached_tokens, cache_write_tokens, output_tokens, reasoning_tokens
    ),
    {sums}
GROUP BY ALL
