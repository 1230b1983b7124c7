-- One row for each tenant's and model's share of a node's day, and one for its idle time. They add up to its bill.
-- day: The day, in the billing zone. Only time for which the node has a cost is here, up to now
-- node: The node
-- tenant: Whose calls ran. Null for idle time
-- provider: The model's provider. Null for idle time
-- model: The model. Null for idle time
-- gpu_seconds: The time of the GPUs that the calls ran on, split among them by the work that each caused
-- cost: That share of what the node cost
SELECT
    day,
    node,
    tenant,
    provider,
    model,
    CAST(gpu_microseconds AS DECIMAL(24, 0)) * 0.000001 AS gpu_seconds,
    CAST(picos AS DECIMAL(26, 0)) * 0.000000000001 AS cost
FROM (
    {node_costs}
)
