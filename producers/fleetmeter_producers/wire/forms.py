"""The text fields of a multipart form, which is how audio is sent. Its files are skipped, and not copied."""

from collections.abc import Iterator
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value

_PARTS_MAX = 1_000
_PART_HEAD_BYTES_MAX = 4096


def boundary_of(content_type: bytes) -> bytes | None:
    """None for a body that is not a form."""
    header = Message()
    header["content-type"] = content_type.decode("latin-1")
    boundary = header.get_boundary() if header.get_content_type() == "multipart/form-data" else None
    return boundary.encode("latin-1", "replace") if boundary else None


def form_fields(body: bytes, boundary: bytes) -> Iterator[tuple[str, memoryview]]:
    """Each part's name and content. Raise ValueError if the form is not whole."""
    delimiter = b"--" + boundary
    start = body.index(delimiter) + len(delimiter)
    for _ in range(_PARTS_MAX):
        if body.startswith(b"--", start):
            return
        content_at = body.index(b"\r\n\r\n", start, start + _PART_HEAD_BYTES_MAX) + 4
        end = body.index(b"\r\n" + delimiter, content_at)
        head = BytesHeaderParser().parsebytes(body[start:content_at].lstrip())
        yield (
            collapse_rfc2231_value(head.get_param("name", "", "content-disposition")),
            memoryview(body)[content_at:end],
        )
        start = end + 2 + len(delimiter)
    raise ValueError(f"it has more than {_PARTS_MAX:,} parts")


def with_field(body: bytes, boundary: bytes, name: str, value: str) -> bytes:
    part = f'\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n'.encode()
    return b"".join((b"--", boundary, part, body[body.index(b"--" + boundary) :]))
