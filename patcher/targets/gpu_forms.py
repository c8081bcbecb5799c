"""Chooses layers that ncnn runs on a GPU, for files that are meant for one."""

from patcher.bundle.files import Files
from patcher.net.gpu_products import matmuls_as_gemms
from patcher.net.net import Net
from patcher.net.survey import shapes_in
from patcher.runtime.manifest import Ports
from patcher.verify.proof import Workspace
from patcher.verify.test_set import TestSet


def with_gpu_forms(net: Net, ports: Ports, tests: TestSet, workspace: Workspace) -> Net:
    blobs = [blob for x in net if x.kind == "MatMul" for blob in (*x.inputs, *x.outputs)]
    if not blobs:
        return net
    files = Files.of_net(net, ports, workspace.folder)
    by_size = {tuple(x.shape for x in trial.inputs): trial for trial in tests.trials}
    surveys = (workspace.here.survey(files, x.arrays, blobs) for x in by_size.values())
    return matmuls_as_gemms(net, [*map(shapes_in, surveys)])
