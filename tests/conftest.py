"""Whichever test imports Ray first, it is already set to contact nothing outside."""

import os
import secrets

from hetrl.launcher.local import QUIET

os.environ.update(QUIET, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
os.environ["OMP_NUM_THREADS"] = "1"  # idle threads spin, on cores that workers need
