"""Count who answered, how fast, and how often the student agrees with the big model, in Prometheus's format."""

import math
from collections import Counter as Tally

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self._registry = own = CollectorRegistry()
        self._answered, self._audited = Tally[str](), Tally[str]()
        self._requests = Counter("alambique_requests", "Chat requests.", ["answered_by", "reason"], registry=own)
        self._seconds = Histogram(
            "alambique_request_seconds", "Time until a reply starts.", ["answered_by"], buckets=SECONDS, registry=own
        )
        self._audits = Counter("alambique_audits", "Sure answers checked by the fallback.", ["outcome"], registry=own)
        coverage = Gauge("alambique_coverage", "The share of chat requests that the student answered.", registry=own)
        coverage.set_function(lambda: _share(self._answered["student"], self._answered.total()))
        agreement = Gauge("alambique_agreement", "The share of audited answers that the fallback gave.", registry=own)
        agreement.set_function(
            lambda: _share(self._audited["agreed"], self._audited["agreed"] + self._audited["differed"])
        )

    def count_request(self, answered_by: str, reason: str, seconds: float) -> None:
        self._answered[answered_by] += 1
        self._requests.labels(answered_by, reason).inc()
        self._seconds.labels(answered_by).observe(seconds)

    def count_audit(self, outcome: str) -> None:
        self._audited[outcome] += 1
        self._audits.labels(outcome).inc()

    def page(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)


def _share(part: int, whole: int) -> float:
    return part / whole if whole else math.nan
