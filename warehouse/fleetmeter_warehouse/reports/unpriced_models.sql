SELECT provider, model, min(ended_at) AS first_at
FROM {call}
WHERE cost IS NULL
GROUP BY ALL
ORDER BY ALL
