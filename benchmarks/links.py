"""Two processes that train together, over a loopback link of a chosen speed.

They run in a network namespace of their own, so that no other traffic is slowed. That needs Linux's
`unshare`, `ip` and `tc`.
"""

import os
import subprocess
import sys
from collections.abc import Callable

import harness
import jax

HOST = os.environ.get("BENCH_HOST")
"""Which of the two processes this is, or `None` in the one that starts them."""
RATES = {"A plain loopback": None, "4 Gbit/s": "4gbit", "1 Gbit/s": "1gbit"}
"""Both directions share the rate."""

_BOTH = """
set -e; hostname localhost; ip link set lo up; half=$(($(nproc) / 2))
BENCH_HOST=1 taskset -c $half-$((2 * half - 1)) "$@" >/dev/null &
trap "kill $! 2>/dev/null || true" EXIT
BENCH_HOST=0 taskset -c 0-$((half - 1)) "$@"
"""


def start(section: str) -> None:
    """Runs a section of this script in both processes, each on half of the cores."""
    as_root = ["--map-root-user"] if os.geteuid() else []
    script = [sys.executable, sys.argv[0], section]
    subprocess.run(["unshare", *as_root, "-nu", "sh", "-c", _BOTH, "sh", *script], check=True)


def set_up(devices: int) -> None:
    """Gives a process of the two one CPU device, and any other so many."""
    jax.config.update("jax_platforms", "cpu")
    if HOST is None:
        os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={devices}"
        return
    del os.environ["XLA_FLAGS"]
    if "jax_cpu_enable_gloo_collectives" in jax.config.values:  # Newer JAX has them by default.
        jax.config.update("jax_cpu_enable_gloo_collectives", True)
    jax.distributed.initialize("127.0.0.1:7654", num_processes=2, process_id=int(HOST))


def race(contenders: dict[str, Callable[[], None]], peer: str, ours: tuple[str, ...]) -> None:
    """Shows each contender's time against the peer's, at each rate."""
    for title, rate in RATES.items():
        if rate and HOST == "0":
            limit = f"tc qdisc replace dev lo root tbf rate {rate} burst 512kb latency 200ms"
            subprocess.run(limit.split(), check=True)
        seconds = harness.race(title, contenders, rounds=7 if rate == "4gbit" else 3)
        for name in contenders:
            if name != peer:
                most = 0.5 if rate == "4gbit" and name in ours else None
                harness.show(f"{name} / {peer}", seconds[name] / seconds[peer], most=most)
