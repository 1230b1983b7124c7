SELECT provider, model, min(ended_at) FILTER (WHERE cost IS NULL) AS first_unpriced_at
FROM {call}
GROUP BY ALL
ORDER BY ALL
