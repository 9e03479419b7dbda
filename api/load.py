"""The service under load: reads while every worker is busy, memory over many plans, and listing.

It starts its own `hetrl serve` on loopback, and exits 1 if a target is missed. Run it on an idle machine.
"""

import argparse
import asyncio
import json
import random
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import psutil
import yaml

from hetrl.api.schemas import PlanSummary
from hetrl.api.store import queries
from hetrl.api.store.database import DATABASE_FILE
from hetrl.api.worker_calls import StoredPlan

ROOT = Path(__file__).parents[1]
CLIENTS, READ_SECONDS, MOST_P99_MS = 50, 60, 100
PLANS, MOST_GROWTH = 1000, 1.1  # from the first fifth of the plans to the last
FEW, MANY, MOST_LISTING_RATIO = 100, 100_000, 1.2
ASYNC = {"Prefer": "respond-async"}
SMALL = json.loads((ROOT / "api/plan-request.json").read_text()) | {"evaluations": 5}
LARGE = {
    "cluster": yaml.safe_load((ROOT / "profiles/clusters/multi-country.yaml").read_text()),
    "workload": yaml.safe_load((ROOT / "profiles/workloads/qwen3-8b-ppo-sync.yaml").read_text()),
}


class Service(NamedTuple):
    process: psutil.Process
    session: aiohttp.ClientSession

    async def ask(self, method: str, path: str, **options: Any) -> Any:
        async with self.session.request(method, path, raise_for_status=True, **options) as reply:
            return await (reply.json() if reply.content_type == "application/json" else reply.text())


@asynccontextmanager
async def service(folder: Path) -> AsyncIterator[Service]:
    command = [sys.executable, "-m", "hetrl", "serve", "--port", "0", "--data-dir", str(folder)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (found := re.search(r"Serving on (\S+)", said := Path(log.name).read_text())):
                assert process.poll() is None, said
                await asyncio.sleep(0.1)
            async with aiohttp.ClientSession(found[1]) as session:
                yield Service(psutil.Process(process.pid), session)
        finally:
            process.terminate()


async def reads(folder: Path) -> bool:
    """Each client sends its next request as soon as it has an answer. One in ten asks for a search."""
    milliseconds, statuses, busy = defaultdict[str, list[float]](list), Counter[int](), list[bool]()
    async with service(folder) as server:
        stored = [await server.ask("POST", "/v1/plans", json=LARGE | {"evaluations": 5}) for _ in range(20)]
        ids, body = [plan["id"] for plan in stored], json.dumps(LARGE)
        jobs = [(await server.ask("POST", "/v1/plans", data=body, headers=ASYNC))["id"] for _ in range(16)]
        end = time.monotonic() + READ_SECONDS

        async def client(chance: random.Random) -> None:
            while time.monotonic() < end:
                paths = {
                    "plan": f"/v1/plans/{chance.choice(ids)}",
                    "report": f"/v1/plans/{chance.choice(ids)}/report",
                    "list": "/v1/plans",
                    "job": f"/v1/jobs/{chance.choice(jobs)}",
                    "health": "/healthz",
                }
                kind, began = chance.choices([*paths, "search"], [3, 1, 2, 2, 1, 1])[0], time.perf_counter()
                post = kind == "search"
                async with (
                    server.session.post("/v1/plans", data=body, headers=ASYNC)
                    if post
                    else server.session.get(paths[kind])
                ) as reply:
                    await reply.read()
                statuses[reply.status] += 1
                if not post:
                    milliseconds[kind].append(1000 * (time.perf_counter() - began))

        async def watch() -> None:
            while time.monotonic() < end:
                figures = dict(
                    line.rsplit(" ", 1) for line in (await server.ask("GET", "/metrics")).splitlines()
                )
                busy.append(figures['hetrl_jobs{state="running"}'] == figures["hetrl_workers"])
                await asyncio.sleep(1)

        await asyncio.gather(watch(), *(client(random.Random(seed)) for seed in range(CLIENTS)))
    milliseconds["all reads"] = [each for times in milliseconds.values() for each in times]
    print(
        f"{CLIENTS} clients for {READ_SECONDS} s. No worker was idle in {sum(busy)} of {len(busy)} samples."
    )
    for kind, times in milliseconds.items():
        median, p99, most = np.percentile(times, [50, 99, 100])
        print(f"  {kind:10}{len(times):8,}  median {median:4.0f} ms  p99 {p99:4.0f} ms  most {most:5.0f} ms")
    print(f"  statuses: {dict(sorted(statuses.items()))}")
    quick = np.percentile(milliseconds["all reads"], 99) < MOST_P99_MS
    return bool(quick and all(busy) and statuses.keys() <= {200, 202, 429})


async def memory(folder: Path) -> bool:
    """No two requests are alike, so that any cache would grow."""
    sizes, numbers = [], iter(range(PLANS))
    async with service(folder) as server:

        async def client() -> None:
            for number in numbers:
                nodes = [node | {"name": f"{node['name']}-{number}"} for node in SMALL["cluster"]["nodes"]]
                workload = SMALL["workload"] | {"prompt_tokens": 100 + number}
                request = SMALL | {"cluster": {"nodes": nodes}, "workload": workload}
                plan = await server.ask(
                    "POST", "/v1/plans", json=request, headers={"Idempotency-Key": str(number)}
                )
                await server.ask("GET", f"/v1/plans/{plan['id']}/report")
                own, *workers = (
                    each.memory_info().rss for each in (server.process, *server.process.children())
                )
                sizes.append((own / 2**20, (own + sum(workers)) / 2**20))

        await asyncio.gather(*(client() for _ in range(4)))
    fifths = np.median(np.reshape(sizes, (5, -1, 2)), axis=1)
    print(f"Resident MiB over {PLANS:,} plans and their reports, the median of each fifth:")
    for name, figures in zip(("the server", "with workers"), fifths.T, strict=True):
        print(f"  {name:14}" + "".join(f"{figure:6.0f}" for figure in figures))
    return bool(fifths[-1, 1] <= MOST_GROWTH * fifths[0, 1])


async def listing(folder: Path) -> bool:
    """Two services, asked in turns. Their stores are filled with copies of a real plan."""
    async with service(folder / "few") as few, service(folder / "many") as many:
        for server, name, count in ((few, "few", FEW), (many, "many", MANY)):
            document = json.dumps(await server.ask("POST", "/v1/plans", json=SMALL), indent=1).encode()
            summary = PlanSummary(**(await server.ask("GET", "/v1/plans"))["items"][0])
            with closing(sqlite3.connect(folder / name / DATABASE_FILE)) as database, database:
                copies = (summary.model_copy(update={"id": uuid.uuid4().hex}) for _ in range(count - 1))
                queries.add_plans(database, (StoredPlan(copy, document) for copy in copies))
        seconds, chance = defaultdict[tuple[str, int], list[float]](list), random.Random(0)
        for _ in range(2000):
            for server, count in ((few, FEW), (many, MANY)):
                for page, cursor in (("the first page", ""), ("any page", chance.randint(51, count))):
                    began = time.perf_counter()
                    assert len((await server.ask("GET", f"/v1/plans?cursor={cursor}"))["items"]) == 50
                    seconds[page, count].append(time.perf_counter() - began)
    print(f"Listing 50 of {FEW} plans, and of {MANY:,}:")
    ratios = []
    for page in ("the first page", "any page"):
        small, large = (1000 * np.median(seconds[page, count]) for count in (FEW, MANY))
        ratios.append(large / small)
        print(f"  {page:16}{small:.2f} ms, {large:.2f} ms: {ratios[-1]:.2f} times")
    return bool(max(ratios) <= MOST_LISTING_RATIO)


def main() -> None:
    parts = {part.__name__: part for part in (reads, memory, listing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts))
    only, missed = parser.parse_args().only, []
    for name in [only] if only else parts:
        with tempfile.TemporaryDirectory() as folder:
            missed += [] if asyncio.run(parts[name](Path(folder))) else [name]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
