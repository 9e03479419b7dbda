"""Prometheus metrics. Every label has few values, whatever clients send."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

_REQUEST_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30, 120, 600)
_JOB_BUCKETS = (0.5, 2, 5, 15, 30, 60, 120, 300, 600, 1800)


class Metrics:
    def __init__(self) -> None:
        self._registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter(
            "hetrl_http_requests", "Requests answered", ["method", "route", "status"], registry=own
        )
        self.request_seconds = Histogram(
            "hetrl_http_request_seconds",
            "Time to answer a request",
            ["method", "route"],
            buckets=_REQUEST_BUCKETS,
            registry=own,
        )
        self.workers = Gauge("hetrl_workers", "Searches that can run at once", registry=own)
        self.jobs = Gauge("hetrl_jobs", "Unfinished jobs", ["state"], registry=own)
        self.finished_jobs = Counter("hetrl_jobs_finished", "Jobs finished", ["kind", "state"], registry=own)
        self.job_seconds = Histogram(
            "hetrl_job_seconds", "Time that a job held a worker", ["kind"], buckets=_JOB_BUCKETS, registry=own
        )
        self.runs = Gauge("hetrl_runs", "Unfinished runs", registry=own)

    def text(self) -> bytes:
        return generate_latest(self._registry)
