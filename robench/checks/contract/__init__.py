"""Whether a plugin's defenses and attacks keep the contract. They are tried on the demo models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robench import progress
from robench.errors import UsageError, suggest
from robench.options import Spec, parse_specs
from robench.plugins import Registry

_KINDS = {"defense": "defenses", "attack": "attacks"}


def check_contracts(names: Any, defense: Any, attack: Any, files: Sequence[Path]) -> list[dict[str, Any]]:
    """With no name, all that the `files` offer, or else all that is installed beside robench."""
    from robench.checks.contract.attacks import AttackTrial
    from robench.checks.contract.defenses import DefenseTrial

    registry, results = Registry(files), []
    wanted = [(kind, spec) for kind, given in zip(_KINDS, (defense, attack), strict=True) for spec in _specs(given)]
    wanted += [(kind, spec) for spec in _specs(names) for kind in _kinds_of(spec, registry)]
    if not wanted:
        wanted = _third_parties(registry, files)
        for plugin, problem in () if files else registry.broken.items():
            results.append(_result("plugin", plugin, [{"check": "loads", "answer": "fail", "finding": problem}]))
    if not (wanted or results):
        raise UsageError("There is no defense or attack to check. Install yours with pip install -e, or give --plugin.")
    for kind, spec in wanted:
        trial = (DefenseTrial if kind == "defense" else AttackTrial)(spec, registry)
        with progress.silence():
            results.append(_result(kind, trial.label, trial.checks()))
        progress.say(f"{trial.label}: {results[-1]['verdict']}")
    return results


def _result(kind: str, name: str, checks: list[dict[str, str]]) -> dict[str, Any]:
    verdict = "failed" if any(check["answer"] == "fail" for check in checks) else "passed"
    return {"kind": kind, "name": name, "verdict": verdict, "checks": checks}


def _specs(given: Any) -> list[Spec]:
    return parse_specs(given) if given else []


def _kinds_of(spec: Spec, registry: Registry) -> list[str]:
    if not (kinds := [kind for kind, plural in _KINDS.items() if spec.name in registry.claims[plural]]):
        known = [name for plural in _KINDS.values() for name in registry.claims[plural]]
        hint = "For a file, write --plugin FILE.py." if Path(spec.name).is_file() else suggest(spec.name, known)
        broken = "".join(f" The plugin {who} is broken: {why}." for who, why in registry.broken.items())
        raise UsageError(f"No installed plugin has a defense or attack '{spec.name}'. {hint}{broken}")
    return kinds


def _third_parties(registry: Registry, files: Sequence[Path]) -> list[tuple[str, Spec]]:
    given = {str(file.resolve()) for file in files}
    return [
        (kind, Spec(name))
        for kind, plural in _KINDS.items()
        for name, claims in registry.claims[plural].items()
        if any(claim.provider in given if given else claim.provider != "robench" for claim in claims)
    ]
