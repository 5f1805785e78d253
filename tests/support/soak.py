"""Sixteen verifying clients, under random kills, stops, resizes and restarts."""

import contextlib
import json
import random
import signal
import time

from harness import descriptors, finish, status_kib

WRONG_BYTES = 3


class WrongBytes(Exception):
    pass


class Soak:
    def __init__(self, daemon, paths, env=None):
        self.daemon, self.paths, self.env = daemon.start("8M"), paths, env or {}
        self.random = random.Random(1)
        self.totals = dict.fromkeys(["accepted", "retries", "private_reads", "restarts"], 0)
        self.samples = []
        self.clients = [self.new_client() for _ in range(16)]

    def new_client(self):
        pick = self.random.choice
        flags = [
            "--seconds",
            pick([1, 2, 4]),
            "--seed",
            self.random.getrandbits(32),
            "--top-k",
            pick([2, 4, 24]),
        ]
        return self.daemon.start_verifier(
            pick(self.paths), *flags, "--linger", pick([0, 200, 2000]), env=self.env
        )

    def collect(self, client):
        result = finish(client, None)
        if result.returncode == WRONG_BYTES:
            raise WrongBytes
        assert result.returncode in (0, -signal.SIGKILL), result.stderr
        for key, count in json.loads(result.stdout or "{}").items():
            self.totals[key] = self.totals.get(key, 0) + count

    def disturb(self, may_restart):
        client, dice = self.random.choice(self.clients), self.random.random()
        if dice < 0.1:
            client.kill()
        elif dice < 0.8:
            client.send_signal(signal.SIGSTOP if dice < 0.25 else signal.SIGCONT)
        elif dice < 0.92:
            self.daemon.ctl("resize", self.random.choice(["2M", "4M", "6M", "8M"]))
        elif dice < 0.98:
            self.daemon.ctl(
                self.random.choice(["pin", "unpin", "evict"]), self.paths[0], "--experts", "0-1", status=None
            )
        elif may_restart:
            self.random.choice([self.daemon.kill, self.daemon.stop])()
            self.daemon.start("8M")
            self.totals["restarts"] += 1

    def run(self, seconds):
        """The second half has one daemon throughout, so that growth would show."""
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < seconds:
            self.disturb(may_restart=elapsed < seconds / 2)
            for i, client in enumerate(self.clients):
                if client.poll() is not None:
                    self.collect(client)
                    self.clients[i] = self.new_client()
            if elapsed > seconds * 0.6:
                pid = self.daemon.process.pid
                self.samples.append((status_kib(pid, "RssAnon"), len(descriptors(pid))))
            time.sleep(0.02)
        for client in self.clients:
            with contextlib.suppress(ProcessLookupError):
                client.send_signal(signal.SIGCONT)
        for client in self.clients:
            self.collect(client)
