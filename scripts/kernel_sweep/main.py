"""Runs every case on emulated ARM and on x86. Exits with 1 if one differs that no known fault
explains, or if a fault's workaround does not make it right."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

from kernel_sweep.cases import FAMILIES, Case
from kernel_sweep.comparing import differences, net_of
from patcher.devices.arm import arm_devices
from patcher.devices.device import Device
from patcher.net.faults import avoid_faults, faults_in

# Without fp16 arithmetic, and with it and 8-bit dot products.
CPUS = "cortex-a53", "cortex-a76"


def unexplained(cases: Sequence[Case], arm: Device, known: Counter) -> list[str]:
    """`known` counts the cases that a fault explains, by its effect."""
    problems, avoidable = [], []
    for case, precision, how in differences(cases, arm, ("fp32", "fp16")):
        faults = [fault for _, fault in faults_in(net_of(case), {})]
        known.update(fault.effect for fault in faults)
        if not faults:
            problems.append(f"{case}, in {precision}: {how}")
        elif all(fault.avoided for fault in faults):
            avoidable.append(case)
    left = differences(avoidable, arm, ("fp16",), lambda net: avoid_faults(net, {}))
    return problems + [f"{case}, with the workaround: {how}" for case, _, how in left]


def main(sessions: ExitStack) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="append", help=f"by default, {', '.join(CPUS)}")
    parser.add_argument("--family", action="append", choices=[x.__name__ for x in FAMILIES])
    options, problems = parser.parse_args(), []
    for cpu in options.cpu or CPUS:
        if not (devices := arm_devices(Device(600), sessions, cpu)):
            parser.error("run `pnnx-patcher setup-arm` first")
        for family in (x for x in FAMILIES if x.__name__ in (options.family or [x.__name__])):
            cases, known = list(family()), Counter()
            problems += (found := unexplained(cases, devices[0], known))
            print(f"{cpu} {family.__name__}: {len(cases)} cases, {len(found)} unexplained")
            lines = [f"{count} runs differ, as ncnn {effect}" for effect, count in known.items()]
            print(*(f"  {line}\n" for line in lines + found), sep="", end="", flush=True)
    return int(bool(problems))


if __name__ == "__main__":
    with ExitStack() as stack:
        sys.exit(main(stack))
