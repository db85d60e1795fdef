import asyncio
import threading

from kvd.peer.direct import threads


def test_threads_end_after_a_burst_and_no_job_is_lost(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0)
    go = threading.Event()

    def job():
        go.wait()
        return threading.current_thread()

    async def bursts():
        pool = threads.Threads("burst")
        jobs = [pool.run(job) for _ in range(3)]
        await asyncio.sleep(0.01)  # its timer is due first
        go.set()
        for thread in await asyncio.gather(*jobs):
            thread.join(60)
            assert not thread.is_alive()
        assert await pool.run(int, "7") == 7

    asyncio.run(bursts())
