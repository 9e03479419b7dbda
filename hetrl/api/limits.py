"""What one request may cost the service. docs/service.md states each."""

from hetrl.spec.limits import MIB, SPEC_SIZE, Size

REQUEST_SIZE = Size(2 * SPEC_SIZE.bytes, 2 * SPEC_SIZE.values)  # a cluster and a workload
RUN_REQUEST_SIZE = Size(4096, 100)
BUFFERED_BYTES = 512 * MIB  # of all the bodies in memory

HEADER_SECONDS = 10
BODY_SECONDS = 60
DOCUMENT_SECONDS = 120  # to validate, evaluate or render one document
SEARCH_SECONDS = 600
OVERRUN_SECONDS = 120  # a search goes past its limit until it has a first plan

DOCUMENT_WORKERS = 2
QUEUED_DOCUMENTS = 64
ACTIVE_RUNS = 64

PAGE_ITEMS = 1000
LOG_CHARACTERS = 256 * 1024
