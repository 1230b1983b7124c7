-- One row for each time in which a tenant was in one cost centre. A call is in the one that holds at its ended_at.
-- tenant: The tenant
-- cost_center: Its cost centre
-- valid_from: From this time on
-- valid_until: Up to this time. Null if it still holds
SELECT * FROM {cost_center_periods}
