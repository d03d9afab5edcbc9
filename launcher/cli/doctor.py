"""`launcher doctor`: what works on this machine, and how fast."""

import argparse
import json
from collections.abc import Iterator

from trainers.system.isolation import CallFailed, call_isolated

#: Functions of `launcher.cli.doctor_probes`, and the seconds that each may take.
_PROBES = {"machine": 300, "head": 600, "ranks": 300}


def define_doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the results as one JSON object.")
    parser.set_defaults(handler=run_checks)


def run_checks(args: argparse.Namespace) -> int:
    checks = []
    for check in _checks():
        checks.append(check)
        if not args.json:
            print(f"{check['status']:<8} {check['name']:<12} {check['detail']}", flush=True)
    ok = all(check["status"] != "failed" for check in checks)
    if args.json:
        print(json.dumps({"ok": ok, "checks": checks}, indent=1))
    return 0 if ok else 1


def _checks() -> Iterator[dict[str, str]]:
    """Yield the checks. Each probe has its own process, since a broken driver may crash it."""
    for name, timeout in _PROBES.items():
        try:
            yield from call_isolated(f"launcher.cli.doctor_probes:{name}", timeout=timeout)
        except CallFailed as error:
            yield {"name": name, "status": "failed", "detail": f"The check failed: {error}."}
