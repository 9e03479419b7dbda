"""A cache of rendered plans. A stored plan never changes, so no entry goes stale."""

import asyncio
from collections.abc import Callable

from hetrl.api.store import queries
from hetrl.api.store.database import Database
from hetrl.api.worker_pool import DocumentPool

MAX_BYTES = 16 * 2**20

_Render = Callable[[bytes], bytes]


class RenderCache:
    def __init__(self, database: Database, pool: DocumentPool) -> None:
        self._database, self._pool = database, pool
        self._in_flight: dict[tuple[_Render, str], asyncio.Task[bytes]] = {}
        self._entries: dict[tuple[_Render, str], bytes] = {}

    async def get(self, render: _Render, plan_id: str) -> bytes:
        """Concurrent requests for one entry share one call of `render`."""
        plan, key = queries.get_plan(self._database.reader, plan_id), (render, plan_id)
        if key in self._entries:
            return self._entries[key]
        if key not in self._in_flight:
            self._in_flight[key] = asyncio.create_task(self._fill(render, plan_id, plan))
        return await self._in_flight[key]

    async def _fill(self, render: _Render, plan_id: str, plan: bytes) -> bytes:
        try:
            rendered = self._entries[render, plan_id] = await self._pool.call(render, plan)
        finally:
            del self._in_flight[render, plan_id]
        while sum(map(len, self._entries.values())) > MAX_BYTES:
            del self._entries[next(iter(self._entries))]
        return rendered
