-- Models have their display names, such as `Claude Sonnet 4.5`. A tool has none.
SELECT
    line,
    'anthropic' AS provider,
    coalesce(regexp_replace(lower(given(model)), '[\pZ.]+', '-', 'g'), {no_model}) AS model,
    given(workspace) AS tenant,
    members({provider_key: given(api_key)}) AS tags,
    usage_date_utc AS summed_since,
    middle(usage_date_utc, usage_date_utc + length) AS ended_at,
    0 AS summed_calls,
    cost_usd AS reported_cost
FROM (SELECT *, span(usage_date_utc) AS length FROM cells)
WHERE cost_usd <> 0
