"""The one spelling of a path that clients write in several ways: without /v1, or as Azure OpenAI has it."""

import re
from urllib.parse import unquote

_API_VERSION = re.compile(rb"(?<=[?&])api-version=[^&]*&?")
_UNDER_V1 = (
    rb"/(?:chat/completions|completions|embeddings|rerank|score|responses(?:/compact|/input_tokens)?"
    rb"|audio/\w+|images/\w+|models(?:/[^?]+)?)"
)
_SPELLINGS = re.compile(rb"(?:/openai(?:/v1|/deployments/([^?]+?))?)?(%b(?:\?.*)?)" % _UNDER_V1)


def usual_target(target: bytes) -> tuple[bytes, str]:
    """The target under /v1, if it belongs there, and the model that it names, if it names one."""
    spelling = _SPELLINGS.fullmatch(target)
    if spelling is None:
        return target, ""
    deployment, rest = spelling.groups(b"")
    # The client's version of Azure's API means nothing to other servers, and an Azure upstream has its own.
    return b"/v1" + _API_VERSION.sub(b"", rest).rstrip(b"?&"), unquote(deployment)
