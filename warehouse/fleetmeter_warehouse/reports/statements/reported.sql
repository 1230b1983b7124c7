SELECT node, max(ended_at) AS last_reported_at FROM {call} WHERE {in_range} GROUP BY node
