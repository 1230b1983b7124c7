-- Which of the sought calls the ledger holds, where only their ids are known.
SELECT label
FROM sought
SEMI JOIN (SELECT id FROM {calls} WHERE ended_at >= $first) USING (id)
