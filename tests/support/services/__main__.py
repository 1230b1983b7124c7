"""Download every server now, side by side, so that no test spends its time limit on it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.support.services import conda_program, kafka, litellm, models

PACKAGES = ("llama.cpp", "seaweedfs", "prometheus", "docker-compose")

with ThreadPoolExecutor() as threads:
    downloads = (
        models.model_folder,
        kafka.jars,
        litellm.program,
        *(partial(conda_program, package) for package in PACKAGES),
    )
    for download in [threads.submit(download) for download in downloads]:
        download.result()
