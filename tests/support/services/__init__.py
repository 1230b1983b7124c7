"""Real servers for tests and benchmarks. Each is downloaded on first use, and listens on loopback only."""

from tests.support.services.downloads import MissingTool, conda_program
from tests.support.services.kafka import Broker
from tests.support.services.litellm import litellm_proxy
from tests.support.services.models import MODEL, llama_cpp, ollama
from tests.support.services.s3 import S3Server, seaweedfs

__all__ = [
    "MODEL",
    "Broker",
    "MissingTool",
    "S3Server",
    "conda_program",
    "litellm_proxy",
    "llama_cpp",
    "ollama",
    "seaweedfs",
]
