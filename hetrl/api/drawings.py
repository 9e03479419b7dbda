"""Views of stored plans. A plan never changes, so the latest that were drawn are kept."""

import asyncio
from collections.abc import Callable

from hetrl.api.store import plans
from hetrl.api.store.database import Database
from hetrl.api.workers.pool import Checkers

KEPT_BYTES = 16 * 2**20

_Draw = Callable[[bytes], bytes]


class Drawings:
    def __init__(self, database: Database, checkers: Checkers) -> None:
        self._database, self._checkers = database, checkers
        self._under_way: dict[tuple[_Draw, str], asyncio.Task[bytes]] = {}
        self._kept: dict[tuple[_Draw, str], bytes] = {}

    async def get(self, draw: _Draw, plan_id: str) -> bytes:
        """Those who ask for one at the same time share its drawing."""
        plan, key = plans.get(self._database.reader, plan_id), (draw, plan_id)
        if key in self._kept:
            return self._kept[key]
        if key not in self._under_way:
            self._under_way[key] = asyncio.create_task(self._draw(draw, plan_id, plan))
        return await self._under_way[key]

    async def _draw(self, draw: _Draw, plan_id: str, plan: bytes) -> bytes:
        try:
            drawing = self._kept[draw, plan_id] = await self._checkers.call(draw, plan)
        finally:
            del self._under_way[draw, plan_id]
        while sum(map(len, self._kept.values())) > KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        return drawing
