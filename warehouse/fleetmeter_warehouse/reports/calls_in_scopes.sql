SELECT coalesce(sum(calls), 0)::BIGINT AS calls, min(first_at) AS first_at
FROM (
    SELECT provider, model, tenant, node, count(*) AS calls, min(ended_at) AS first_at
    FROM {call}
    WHERE ended_at < $until AND model IN (SELECT model FROM scopes)
    GROUP BY ALL
) AS used
SEMI JOIN scopes
    ON used.provider = scopes.provider
    AND used.model = scopes.model
    AND used.tenant = coalesce(scopes.tenant, used.tenant)
    AND used.node = coalesce(scopes.node, used.node)
