"""What /metrics shows. Each module here holds `async def collect(app: FastAPI) -> Iterable[Metric]`."""
