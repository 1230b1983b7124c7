-- The kinds of call that have no cost.
SELECT
    provider,
    model,
    served_model,
    advisor_model,
    service_tier,
    region,
    coalesce(map_keys(quantities), []) || if(input_tokens > 0, ['input_tokens'], [])
        || if(output_tokens > 0, ['output_tokens'], []) AS meters,
    if(reported_cost IS NOT NULL, coalesce(reported_currency, $reported_currency), NULL) AS reported_currency,
    min(ended_at) AS first_at,
    arg_min(tenant, ended_at) AS tenant,
    arg_min(node, ended_at) AS node
FROM {call}
WHERE cost IS NULL
GROUP BY ALL
ORDER BY first_at, provider, model
