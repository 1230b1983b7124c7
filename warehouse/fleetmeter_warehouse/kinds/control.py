import pyarrow as pa

from fleetmeter_warehouse.schema import TIME, Kind, column

KIND = Kind(
    "control",
    pa.schema(
        [
            column("type", pa.string(), "The control event's type"),
            column("id", pa.string(), "The control event's id"),
            column("set_at", TIME, "Its place in the order of changes. Of two with one subject, the later holds"),
            column("body", pa.string(), "The whole event as JSON"),
            column("made_at", TIME, "When the change was made, by the clock of whoever made it"),
            column("actor", pa.string(), "Who made it: a login and a host for a command, a key's id for the API"),
            column("reason", pa.string(), "Why, if the actor said"),
            column("subject", pa.string(), "What it is about, such as a tenant or a model"),
            column("before", pa.string(), "The value that it replaced, as JSON. Null if there was none"),
            column("after", pa.string(), "The value that it set, as JSON"),
        ]
    ),
)
