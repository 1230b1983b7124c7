SELECT reason, count(*) AS rejects, max(rejected_at) AS last_rejected_at, sum(count(*)) OVER ()::BIGINT AS total
FROM {reject}
WHERE {in_range}
GROUP BY reason
ORDER BY rejects DESC, reason
LIMIT $limit
