"""What one request may cost the service. docs/service.md states each."""

from hetrl.spec.limits import MIB, SPEC_SIZE, Size

REQUEST_SIZE = Size(2 * SPEC_SIZE.bytes, 2 * SPEC_SIZE.values)  # a cluster and a workload
RUN_REQUEST_SIZE = Size(4096, 100)
HELD_BYTES = 512 * MIB  # of all the bodies that are being read or checked

HEADER_SECONDS = 10
BODY_SECONDS = 60
CHECK_SECONDS = 120  # to read, evaluate or draw one document
SEARCH_SECONDS = 600
OVERRUN_SECONDS = 120  # a search goes past its limit until it has a first plan

CHECKERS = 2
WAITING_CHECKS = 64
ACTIVE_RUNS = 64

PAGE_ITEMS = 1000
LOG_CHARACTERS = 256 * 1024
