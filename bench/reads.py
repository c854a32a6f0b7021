"""What a shard costs the coordinator with many open reads, and with one.

The reads are those of a stock gRPC client with small windows. A stalled `Loader` would hold 16 MiB.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc  # type: ignore[import-untyped]

from bench.counting import SleepingPadded
from bench.cpu import cpu_seconds
from bench.result import Result, Series, no_growth
from bench.server import Server, serving_source, source_of

READ = "/shardfeed.v1.FeedService/Read"
# `ReadRequest(batch_size=1)` up to its seed's value, and how a response with a batch starts.
REQUEST, BATCH = b"\x38\x01\x18", b"\x0a"
# The server allows 256.
READS_ON_A_CONNECTION = 128
# Each channel has a direct connection of its own, and its windows do not grow.
CHANNEL = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.enable_http_proxy", 0),
]
FILL_SECONDS = 120
MICROSECONDS = "\N{MICRO SIGN}s"


@dataclass(frozen=True)
class ManyReads:
    """A batch takes longer than a shard should, so each shard is one batch."""

    count: int
    at_most: float
    workers: int = 8
    sample_seconds: float = 0.006
    sample_bytes: int = 16 << 10
    buffer_mib: int = 128
    warm_seconds: float = 1
    run_seconds: float = 3

    def measure(self, runs: int) -> Result:
        one = Series("1 read", MICROSECONDS)
        busy = Series(f"{self.count} busy reads", MICROSECONDS)
        stalled = Series(f"1 busy read and {self.count - 1} stalled", MICROSECONDS)
        args = {"length": 10**9, "size": self.sample_bytes, "seconds": self.sample_seconds}
        flags = "--args", json.dumps(args), "--buffer", f"{self.buffer_mib}MiB"
        cases = (one, 1, 0), (busy, self.count, 0), (stalled, 1, self.count - 1)
        for _ in range(runs):
            for costs, reading, resting in cases:
                with serving_source(source_of(SleepingPadded), self.workers, *flags) as server:
                    costs.values.append(asyncio.run(self._cost(server, reading, resting)))

        start = "The coordinator's CPU for each shard"
        findings = [
            no_growth(f"{start}: {many.label}, over one read", many, one, self.at_most)
            for many in (busy, stalled)
        ]
        return Result([one, busy, stalled], findings)

    async def _cost(self, server: Server, busy: int, stalled: int) -> float:
        batches = 0

        async def drain(call: Any) -> None:
            nonlocal batches
            async for response in call:
                batches += response.startswith(BATCH)
            raise RuntimeError("a read has ended")

        async with _reads(server, range(stalled)) as resting:
            await asyncio.gather(*(call.read() for call in resting))
            await self._until_idle(server)
            async with _reads(server, range(stalled, stalled + busy)) as calls:
                readers = [asyncio.create_task(drain(call)) for call in calls]
                await asyncio.sleep(self.warm_seconds)
                counted, before = batches, cpu_seconds([server.pid])
                ended, _ = await asyncio.wait(readers, timeout=self.run_seconds)
                cost = (cpu_seconds([server.pid]) - before) / (batches - counted)
                for reader in ended:
                    reader.result()
                if (reads := server.metric("reads")) != busy + stalled:
                    raise RuntimeError(f"{reads} reads were open instead of {busy + stalled}")
                for reader in readers:
                    reader.cancel()
        return 1e6 * cost

    async def _until_idle(self, server: Server) -> None:
        """The workers stop when every stalled read has filled its share of the buffer."""
        deadline, before = time.monotonic() + FILL_SECONDS, None
        while (busy := server.metric("worker_busy_seconds_total")) != before:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the buffer was not full after {FILL_SECONDS} s")
            before = busy
            await asyncio.sleep(0.5)


@asynccontextmanager
async def _reads(server: Server, seeds: range) -> AsyncIterator[list[Any]]:
    """Each has a seed of its own, or they would share their batches."""
    async with AsyncExitStack() as channels:
        calls = []
        for number, seed in enumerate(seeds):
            if number % READS_ON_A_CONNECTION == 0:
                channel = grpc.aio.insecure_channel(server.address, CHANNEL)
                await channels.enter_async_context(channel)
            calls.append(
                channel.unary_stream(READ)(REQUEST + bytes([128 | seed % 128, seed // 128]))
            )
        yield calls
