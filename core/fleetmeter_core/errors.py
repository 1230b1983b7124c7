class FleetmeterError(Exception):
    """A failure that the user can mend. Its message is one line that names the cause, shown without a traceback."""


class NotFound(FleetmeterError):
    """What a request is about does not exist. The API answers 404."""


class Conflict(FleetmeterError):
    """A request is well formed, but the books are not in a state to take it. The API answers 409."""


class Forbidden(FleetmeterError):
    """A key asked for more than its holder may have. The API answers 403."""


class BadFile(FleetmeterError):
    """A file cannot be read as its sender said. The API answers 422."""
