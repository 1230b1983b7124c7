"""Samples the node's GPUs and its model servers into the spool, beside the proxy and never in its way."""

from fleetmeter_producers.sampler.threads import sampling

__all__ = ["sampling"]
