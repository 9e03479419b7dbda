"""An external module that makes verl pass for its next version."""

import verl

verl.__version__ = "0.9.2"
