FROM python:3.15-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/fleetmeter && /opt/fleetmeter/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.15-slim
COPY --from=build /opt/fleetmeter /opt/fleetmeter
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 fleetmeter && install --directory --owner fleetmeter /data /keys/node /keys/metrics
USER fleetmeter
WORKDIR /data
ENV PATH=/opt/fleetmeter/bin:$PATH FLEETMETER_DATA=/data
CMD ["fleetmeter", "--help"]
