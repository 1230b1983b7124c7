from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import Name


class Import(ControlEvent, tag="import", kw_only=True):
    """Says who imported a file. Its calls are events of their own, with the same `import_id`."""

    subject_fields = ("import_id",)

    import_id: Name
    file: Name


class Void(ControlEvent, tag="void", kw_only=True):
    """Takes the calls of a mistaken import out of the books, those that are still on their way included."""

    subject_fields = ("import_id",)

    import_id: Name
