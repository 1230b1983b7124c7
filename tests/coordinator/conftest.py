from tests.admission.conftest import fleet, quick_reports, server

__all__ = ["fleet", "quick_reports", "server"]
