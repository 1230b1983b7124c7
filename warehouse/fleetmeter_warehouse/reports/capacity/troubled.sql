-- The calls that failed or say that they are retries, and the others that have the prompt of one such `near` them.
WITH calls AS (
    SELECT *, coalesce(attempt > 0, false) OR retry_of IS NOT NULL AS declared
    FROM {measured}
    WHERE {in_range} AND {of_tenants}
),
troubles AS (
    -- Hashes join faster than text, and null has one too.
    SELECT hash(fingerprint) AS troubled
    FROM {near}
    WHERE (outcome <> 'ok' OR attempt > 0 OR retry_of IS NOT NULL) AND {in_reach} AND {of_tenants}
)
SELECT
    id, node, model, tenant, {others}declared, streamed, ended_at, cost, input_tokens, duration_ms, prefill_ms,
    CASE WHEN fingerprint IS NOT NULL THEN hash(tenant, fingerprint) END AS request,
    locality = 'local' AS is_local,
    outcome <> 'ok' AS failed,
    coalesce(sent_at, ended_at) AS began_at,
    {served}
        AND coalesce(status < 400 OR status IN (408, 499, 500, 502, 504), true)
        AND coalesce(duration_ms, input_tokens, status) IS NOT NULL AS served,
    greatest(concurrency, 1) AS sharers,
    -- A server that reports no hits may still say 0.
    CASE WHEN cached_tokens > 0 OR inferred_cached_tokens IS NULL THEN cached_tokens END AS reported_hits
FROM calls
SEMI JOIN troubles ON hash(fingerprint) = troubled
WHERE fingerprint IS NOT NULL OR declared
