import asyncio

import pytest

from hetrl.api.config import RayCluster
from hetrl.api.runs.ray_client import RayClient
from hetrl.errors import RunError


@pytest.mark.parametrize(("answer", "advice"), [(b"", "head is up"), (b"\0\0\x1e\x04\0\r\n\r\n", "8265")])
def test_a_ray_that_is_out_of_reach_is_named_with_the_next_step(answer, advice):
    async def refusal():
        async def speak(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(answer)
            writer.close()

        async with await asyncio.start_server(speak, "127.0.0.1", 0) as server:
            address = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            ray = RayClient("lab", RayCluster(address=address, runs_folder="/runs"))
            with pytest.raises(RunError, match=f"lab at {address} .*{advice}"):
                await ray.ping()
            await ray.close()
            server.close()

    asyncio.run(refusal())
