-- One row for each dated price that stands. One that was corrected is left out.
-- provider: The model's provider
-- model: The model
-- tenant: The tenant that the price is for. Null means all
-- node: The node that the price is for. Null means all
-- valid_from: It applies to calls that end at this time or later
-- valid_until: When the next price in the same scope takes over, if one does
-- per_second: The charge for each second from send to end
-- per_million_input: The charge for a million prompt tokens
-- per_million_cached: The charge for a million cached tokens. Null means the input rate
-- per_million_cache_write: The charge for a million cache-write tokens. Null means the input rate
-- per_million_output: The charge for a million reply tokens
-- other_rates: Those of further quantities. Read one as other_rates['per_thousand_web_searches']
-- tiers: Other rates for long prompts, service tiers, regions and hours, as JSON
-- currency: The currency of the rates. Null means the books' own
-- listed_in: The public price list that it was adopted from
-- layered: Whether it follows wider prices for the rates that it lacks, and covers its model's dated snapshots
-- same_as: For a deployment, the model that it runs and is priced as
-- capabilities: What the model can do
-- context_window: The model's context, in tokens
SELECT
    body ->> 'provider' AS provider,
    body ->> 'model' AS model,
    body ->> 'tenant' AS tenant,
    body ->> 'node' AS node,
    CAST(body ->> 'valid_from' AS TIMESTAMPTZ) AS valid_from,
    valid_until,
    CAST(body ->> 'per_second' AS DECIMAL(24, 12)) AS per_second,
    CAST(body ->> 'per_million_input' AS DECIMAL(24, 12)) AS per_million_input,
    CAST(body ->> 'per_million_cached' AS DECIMAL(24, 12)) AS per_million_cached,
    CAST(body ->> 'per_million_cache_write' AS DECIMAL(24, 12)) AS per_million_cache_write,
    CAST(body ->> 'per_million_output' AS DECIMAL(24, 12)) AS per_million_output,
    body ->> 'tiers' AS tiers,
    CAST(body -> 'capabilities' AS VARCHAR[]) AS capabilities,
    CAST(body ->> 'context_window' AS BIGINT) AS context_window,
    set_at,
    CAST(body -> 'other_rates' AS MAP(VARCHAR, DECIMAL(24, 12))) AS other_rates,
    body ->> 'currency' AS currency,
    body ->> 'listed_in' AS listed_in,
    coalesce(CAST(body ->> 'layered' AS BOOLEAN), false) AS layered,
    body ->> 'same_as' AS same_as
FROM {control} LEFT JOIN {price_ends} USING (id)
WHERE type = 'price' AND corrected IS NOT TRUE
