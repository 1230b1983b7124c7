import hashlib


def repr_digest(sources: object, length: int = 24) -> str:
    """Stands for all that something was derived from. Closings and file names hold these, so it must never change."""
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:length]
