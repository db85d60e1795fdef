import asyncio
import threading
from pathlib import Path

from kvd.peer.direct import threads


def test_a_bursts_threads_end_though_jobs_go_on_and_no_job_is_lost(monkeypatch):
    monkeypatch.setattr(threads, "_LIFE_SECONDS", 0.05)
    go = threading.Event()

    def job():
        go.wait()
        assert Path("/proc/thread-self/comm").read_text() == "burst\n"
        return threading.current_thread()

    async def trickle_after_a_burst():
        pool = threads.Threads("burst")
        jobs = [pool.run(job) for _ in range(3)]
        go.set()
        burst = await asyncio.gather(*jobs)
        while any(thread.is_alive() for thread in burst):
            assert await pool.run(int, "7") == 7
        assert await pool.run(int, "7") == 7

    asyncio.run(asyncio.wait_for(trickle_after_a_burst(), 60))
