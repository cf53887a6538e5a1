"""Keeps an agent on each node that is in use, and carries orders and reports."""

import math
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from syncd.base import Backoff
from syncd_ray import private
from syncd_ray.cluster.agent import AgentReport, Orders, Spot, SyncdAgent
from syncd_ray.cluster.place import Place
from syncd_ray.log import log

IDLE_SECONDS = 15.0
"""Ray counts a node with any actor as busy, so an agent leaves one that has had no work so long."""

_SURVEY_SECONDS = 1.0
_RESTARTS = Backoff(0.5, 30)


@dataclass
class _Node:
    address: str
    needed_at: float = field(default_factory=time.monotonic)
    agent: Any = None
    call: Any = None
    asked_at: float = -math.inf

    heard_at: float = -math.inf
    """When the last call that was answered had been made."""

    deaths: int = 0
    start_at: float = -math.inf


class Fleet:
    """One thread calls `survey`, `reports` and `send`, of which none waits for an agent."""

    def __init__(self, place: Place, spot: Spot | None) -> None:
        self.dead: set[str] = set()
        self.draining: set[str] = set()
        self.problems: dict[str, str] = {}
        """What keeps each node from uploading."""

        self._place, self._spot = place, spot
        self._with_notice: set[str] = set()
        self._posts: dict[str, _Node] = {}
        self._surveyed = -math.inf
        self._actor_class = ray.remote(num_cpus=0)(SyncdAgent)

    def describe(self, node: str) -> str:
        post = self._posts.get(node)
        return f"node {node[:8]}" + (f" ({post.address})" if post else "")

    def has_answered(self, node: str, since: float) -> bool:
        return node in self._posts and self._posts[node].heard_at >= since

    def survey(self) -> None:
        """Look for nodes that have joined, died, or been given work."""
        if (now := time.monotonic()) - self._surveyed < _SURVEY_SECONDS:
            return
        self._surveyed, available = now, private.available_resources()
        self.draining = private.draining_nodes() | self._with_notice
        for node in ray.nodes():
            name = node["NodeID"]
            if not node["Alive"]:
                self.dead.add(name)
                self.problems.pop(name, None)
                if name in self._posts:
                    self._dismiss(self._posts[name])
                continue
            post = self._posts.setdefault(name, _Node(node["NodeManagerAddress"]))
            if name in available and any(
                available[name].get(kind, 0) < node["Resources"].get(kind, 0)
                for kind in ("CPU", "GPU", "TPU")
            ):
                post.needed_at = now

    def reports(self) -> Iterator[tuple[str, AgentReport]]:
        for node, post in list(self._posts.items()):
            if report := self._collect(node, post):
                yield node, report

    def send(self, all_orders: Mapping[str, Orders], holding: Collection[str]) -> None:
        """`holding` are the nodes with parts that are being written, or wait for their round."""
        for node, post in self._posts.items():
            if node in self.dead:
                continue
            orders, now = all_orders.get(node, Orders()), time.monotonic()
            has_work = bool(orders.send or orders.remove)
            if has_work or node in holding:
                post.needed_at = now
            if now - post.needed_at > IDLE_SECONDS:
                self._dismiss(post)
            elif post.call is None and now >= post.start_at:
                post.agent = post.agent or self._start(node)
                if has_work or now - post.asked_at >= _SURVEY_SECONDS:
                    post.call, post.asked_at = post.agent.update.remote(orders), now

    def close(self) -> None:
        for post in self._posts.values():
            self._dismiss(post)

    def _start(self, node: str) -> Any:
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        return self._actor_class.options(scheduling_strategy=strategy).remote(
            self._place, self._spot
        )

    def _collect(self, node: str, post: _Node) -> AgentReport | None:
        if post.call is None or not ray.wait([post.call], timeout=0)[0]:
            return None
        call, post.call = post.call, None
        try:
            report: AgentReport = ray.get(call)
        except ray.exceptions.RayError as error:
            self._dismiss(post)
            post.deaths += 1
            post.start_at = time.monotonic() + _RESTARTS.pause(post.deaths)
            self._surveyed = -math.inf
            self.survey()
            if node not in self.dead:
                cause = " ".join(str(error).strip().splitlines()[-1:]).strip()
                self._note(node, f"its agent has died, and is started again: {cause}")
            return None
        post.heard_at, post.deaths = post.asked_at, 0
        if report.has_notice and node not in self._with_notice:
            log.warning("syncd: %s has a spot notice, so it uploads first", self.describe(node))
            self._with_notice.add(node)
            self.draining.add(node)
        self._note(node, report.problem)
        return report

    def _note(self, node: str, problem: str | None) -> None:
        if not problem:
            self.problems.pop(node, None)
        elif (line := f"{self.describe(node)}: {problem}") != self.problems.get(node):
            self.problems[node] = line
            log.warning("syncd: %s", line)

    def _dismiss(self, post: _Node) -> None:
        if post.agent:
            ray.kill(post.agent)
        post.agent = post.call = None
