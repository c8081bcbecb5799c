"""The targets of one run."""

from patcher.sources.spec import ExportSpec
from patcher.targets.profiles import find_targets, target_names
from patcher.targets.target import Target, make_target


def chosen_targets(spec: ExportSpec) -> list[Target]:
    return [make_target(profile, spec) for profile in spec.targets]


def export_targets(spec: ExportSpec) -> list[Target]:
    """Those that were asked for, and any that this machine is itself."""
    asked = {profile.name for profile in spec.targets}
    others = find_targets(name for name in target_names() if name not in asked)
    local = (make_target(profile, spec) for profile in others if profile.runs_here)
    return chosen_targets(spec) + [target for target in local if target.is_this_machine()]
