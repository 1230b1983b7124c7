import pyarrow as pa

from fleetmeter_core.events.traffic import Throttle
from fleetmeter_warehouse.schema import Kind, event_columns

KIND = Kind("throttle", pa.schema(event_columns(Throttle)), time_column="ended_at")
