-- One row for each change that a person made: prices, costs, budgets, keys, rules, imports and closings.
SELECT
    -- Rows that were stored in format 1 have only their event, until the ledger is migrated.
    -- A key's event holds its hash, and a closing's all of its lines, so those two are not shown.
    coalesce(made_at, set_at) AS made_at,
    actor,
    type,
    subject,
    before,
    coalesce(after, CASE WHEN type NOT IN ('key', 'closing') THEN body END) AS after,
    reason,
    id,
    set_at
FROM {control}
