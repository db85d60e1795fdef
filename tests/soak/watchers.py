"""Follows a tenant's events for as long as the soak runs, and checks each."""

import threading
import time
from collections import Counter
from contextlib import suppress

import kvd
from tests.soak.worker import PROMPTS, keys_of


class Watcher(threading.Thread):
    """It hangs up after some events, or when its daemon goes, and resumes from its cursor."""

    def __init__(self, socket, tenant, model):
        super().__init__(daemon=True)
        self.socket, self.model = socket, model
        self.own = {key for n in range(PROMPTS) for key in keys_of(model, n, tenant)[0]}
        self.there, self.cursor, self.counts = set(), None, Counter()
        self.watch, self.is_stopping, self.error = None, False, None
        self.start()

    def run(self):
        try:
            while not self.is_stopping:
                with suppress(kvd.Unavailable), kvd.connect(self.socket) as client:
                    self.follow(client)
                time.sleep(0.2)
        except BaseException as error:
            self.error = error

    def follow(self, client):
        if not self.cursor:
            self.there.clear()
        with client.watch(self.model, cursor=self.cursor or None) as self.watch:
            for _, event in zip(range(500), self.watch, strict=False):
                self.take(event)

    def take(self, event):
        names = {(event.tier, key) for key in event.keys}
        assert self.own.issuperset(event.keys), "an event tells of another tenant's block"
        if event.kind == "stored":
            assert not names & self.there, "a block is stored twice"
            self.there |= names
        elif event.kind == "removed":
            assert names <= self.there, "a block is removed that was not there"
            self.there -= names
        elif event.kind == "lost":
            self.there.clear()
        self.cursor = event.cursor
        self.counts["events checked"] += len(names)

    def check(self):
        if self.error:
            raise self.error

    def stop(self):
        self.is_stopping = True
        while self.is_alive():
            if self.watch:
                self.watch.close()
            self.join(0.1)
        self.check()
