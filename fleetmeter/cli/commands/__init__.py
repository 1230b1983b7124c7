"""One module for each command, named after it and holding it as `command`.

Each imports what it works with lazily, so that its `--help` is quick. The list of commands imports none.
"""

SUMMARIES = {
    "Running": {
        "demo": "Try Fleetmeter on a simulated fleet.",
        "up": "Run the proxy, the worker and the API.",
        "proxy": "Run a node's proxy, which relays and meters calls.",
        "agent": "Sample a node's GPUs and servers, where no proxy runs.",
        "worker": "Check, price and store events.",
        "api": "Serve the API and the dashboard.",
        "reload": "Apply new settings without a restart.",
    },
    "Calls": {
        "usage": "Show calls, tokens, cost and speed.",
        "sql": "Ask DuckDB about the views.",
        "import": "Store the calls in a usage log, or undo that.",
    },
    "Finance": {
        "provider": "Record a model and its price.",
        "prices": "List prices, import a price list, or adopt list prices.",
        "fx": "Set or list exchange rates.",
        "node": "Record what a node's hardware costs.",
        "nodes": "List nodes' costs, or import a sheet of rates or a cloud's bill.",
        "gpus": "Show how busy the GPUs were, and what tokens really cost.",
        "billing": "Show or change the currency, the zone and how local calls are charged.",
        "adjust": "Book a credit, a fee or shared overhead.",
        "reassign": "Move calls to another tenant, or rename one.",
        "statement": "Show what each tenant or cost centre owes.",
        "export": "Write a month's statement.",
        "close": "Freeze a month's statement for good.",
        "reconcile": "Compare a provider's bill with what was metered.",
        "forecast": "Say what the month will come to, with a range.",
        "explain": "Split a month's change into volume, mix and rate.",
    },
    "Limits": {
        "budget": "Limit what a tenant, a job, a user or a key may spend.",
        "tenant": "Set a tenant's providers, models, rate limits, markup and cost centre.",
        "key": "Create, list, rotate and revoke keys.",
        "alert": "Send alerts to a webhook or to Slack.",
    },
    "Capacity": {
        "diagnose": "Say why a node is slow, and what to do.",
        "retries": "Show what retries cost.",
        "probe": "Measure one model server.",
        "size": "Work out how many nodes a workload needs.",
    },
    "The books": {
        "audit": "Show who changed what, when and why.",
        "verify": "Check the books.",
        "rebuild": "Derive costs and aggregates again.",
        "backup": "Copy the ledger to a folder or to S3.",
        "restore": "Put a backup in place of the ledger.",
        "forget": "Take a user's name out of the books.",
    },
}
