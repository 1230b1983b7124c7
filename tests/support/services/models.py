"""llama.cpp and Ollama, both serving SmolLM2-135M-Instruct (by Hugging Face, Apache 2.0) on one CPU thread."""

import contextlib
import re
import shutil
import tempfile

from tests.support.processes import Daemon, free_port, run
from tests.support.services.downloads import DOWNLOAD_TIMEOUT_S, cached, conda_program

MODEL = "smol"

_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


@contextlib.contextmanager
def llama_cpp(*options, slots=4):
    """Run llama-server, and give its base URL (without /v1)."""
    port = free_port()
    model = ("--model", model_folder() / "model.gguf", "--alias", MODEL)
    size = ("--threads", 1, "--parallel", slots, "--ctx-size", 8192)
    serving = ("--host", "127.0.0.1", "--port", port, "--offline", "--no-ui", "--metrics")
    with Daemon(conda_program("llama.cpp", "llama-server"), *model, *size, *serving, *options) as server:
        url = f"http://127.0.0.1:{port}"
        server.wait_for_url(f"{url}/health")
        yield url


@contextlib.contextmanager
def ollama():
    """Run Ollama, and give its base URL (without /v1)."""
    with _serve_ollama(model_folder() / "ollama") as environment:
        yield f"http://{environment['OLLAMA_HOST']}"


def model_folder():
    """Holds the model as model.gguf, and again in Ollama's own store."""
    return cached(f"{MODEL}-q8_0", _convert_model)


def _convert_model(folder):
    from huggingface_hub import hf_hub_download

    program = conda_program("ollama")
    source = folder / "source"
    for name in _FILES:
        hf_hub_download(_REPOSITORY, name, local_dir=source)
    (folder / "Modelfile").write_text("FROM ./source\nPARAMETER num_thread 1\n")
    with _serve_ollama(folder / "ollama") as environment:
        run(program, "create", MODEL, "-q", "q8_0", cwd=folder, env=environment, timeout_s=DOWNLOAD_TIMEOUT_S)
        modelfile = run(program, "show", MODEL, "--modelfile", env=environment).stdout
    (folder / "model.gguf").hardlink_to(re.search(r"^FROM (.+)$", modelfile, re.MULTILINE)[1])
    shutil.rmtree(source)


@contextlib.contextmanager
def _serve_ollama(store):
    # Ollama writes a key into its home folder, which must not be the user's.
    with tempfile.TemporaryDirectory(prefix="ollama-home-") as home:
        host = f"127.0.0.1:{free_port()}"
        environment = {"HOME": home, "OLLAMA_HOST": host, "OLLAMA_MODELS": store, "OLLAMA_NO_CLOUD": 1}
        with Daemon(conda_program("ollama"), "serve", env=environment) as server:
            server.wait_for_url(f"http://{host}/api/version")
            yield environment
