-- What each account spent on each day of the billing zone. An account with no job is the whole tenant.
WITH quarters AS (
    -- Every zone's midnight falls on a quarter of an hour, so the slow conversion runs on few rows.
    SELECT calls.tenant, accounts.job, epoch_us(ended_at) // 900000000 AS quarter, sum(cost) AS cost
    FROM {calls} AS calls
    LEFT JOIN accounts ON accounts.tenant = calls.tenant AND accounts.job = calls.job
    WHERE calls.tenant IN (SELECT tenant FROM accounts) AND cost > 0
    GROUP BY ALL
)
SELECT tenant, job, timezone($zone, to_timestamp(quarter * 900))::DATE AS day, sum(cost)
FROM quarters
GROUP BY ALL
