-- How long each local stack takes over a prompt token, from the calls that processed about their whole prompt.
SELECT node, model, sum(prefill_ms) / nullif(sum(uncached_tokens), 0) AS cold_ms_per_token
FROM {measured}
WHERE locality = 'local' AND prefill_ms IS NOT NULL AND uncached_tokens >= 0.75 * input_tokens
    AND retry_of IS NULL AND coalesce(attempt, 0) = 0
GROUP BY node, model
