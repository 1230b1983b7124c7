"""Samples the node's GPUs and its model servers, beside the proxy and never in its way, or alone as the agent."""

from fleetmeter_producers.sampler.threads import sampling

__all__ = ["sampling"]
