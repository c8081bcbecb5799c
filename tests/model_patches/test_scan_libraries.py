"""The patches for state-space libraries.

mamba_ssm, VMamba and DepthART cannot be installed without a GPU build. Stand-ins with their
module names and signatures take their place, and like the real kernels they fail on a CPU.
"""

import subprocess
import sys
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
import transformers
from mambapy.mamba import Mamba, MambaConfig
from rule_cases import fixed
from scans import scan_loop

import patcher

A, D, BIAS = -fixed(6, 3).abs(), fixed(6), fixed(1, 6)[0]


def needs_a_gpu(*args, **kwargs):
    raise RuntimeError("Expected u.is_cuda() to be true")


@pytest.fixture
def library(monkeypatch):
    def install(name, **members):
        parts = name.split(".")
        for end in range(1, len(parts) + 1):
            if (package := ".".join(parts[:end])) not in sys.modules:
                monkeypatch.setitem(sys.modules, package, ModuleType(package))
        vars(sys.modules[name]).update(members)
        return sys.modules[name]

    return install


def operands():
    return *torch.randn(2, 1, 6, 40), *torch.randn(2, 1, 2, 3, 40)


def assert_like(tmp_path, model, plain, *inputs):
    report = patcher.export(model, tmp_path / "m.pt", inputs, fp16=False).report
    assert "does not run on this CPU" in str(report)
    (actual,) = patcher.load(tmp_path / "m")(*inputs).values()
    torch.testing.assert_close(torch.from_numpy(actual), plain(*inputs), atol=1e-4, rtol=1e-4)


def expected(u, delta, B, C):
    return scan_loop(u, delta, A, B, C, D, BIAS)


def test_mamba_ssm_by_an_imported_name(library, tmp_path):
    library("mamba_ssm.ops.selective_scan_interface", selective_scan_fn=needs_a_gpu)
    user = library("mamba_ssm.modules.mamba_simple", selective_scan_fn=needs_a_gpu)

    def model(u, delta, B, C):
        return user.selective_scan_fn(
            u, delta, A, B, C, D, z=u, delta_bias=BIAS, delta_softplus=True
        )

    assert_like(tmp_path, model, lambda *x: expected(*x) * F.silu(x[0]), *operands())
    assert user.selective_scan_fn is needs_a_gpu


def test_mamba_ssm_fused_block_against_mambapy(library, tmp_path):
    kernels = library("mamba_ssm.ops.selective_scan_interface", mamba_inner_fn=needs_a_gpu)
    block = Mamba(MambaConfig(8, 1, pscan=False)).layers[0].mixer.requires_grad_(False)
    layers = block.x_proj, block.dt_proj, block.out_proj

    def model(x):
        weights = *block.conv1d.parameters(), *(layer.weight for layer in layers), None
        rest = -block.A_log.exp(), None, None, block.D
        return kernels.mamba_inner_fn(
            block.in_proj(x).mT, *weights, *rest, delta_bias=block.dt_proj.bias
        )

    assert_like(tmp_path, model, block, torch.randn(1, 30, 8))


def test_mamba2_fused_block_against_transformers(library, tmp_path):
    name = "mamba_ssm.ops.triton.ssd_combined"
    sizes = {"hidden_size": 8, "num_heads": 4, "head_dim": 4, "state_size": 5, "n_groups": 1}
    config = transformers.Mamba2Config(**sizes, num_hidden_layers=1, vocab_size=9, chunk_size=8)
    block = transformers.Mamba2Model(config).layers[0].mixer.eval().requires_grad_(False)
    kernels = library(name, mamba_split_conv1d_scan_combined=needs_a_gpu)

    def model(x):
        return kernels.mamba_split_conv1d_scan_combined(
            *(block.in_proj(x), block.conv1d.weight[:, 0], block.conv1d.bias, block.dt_bias),
            -block.A_log.exp(),
            D=block.D,
            chunk_size=8,
            seq_idx=None,
            rmsnorm_weight=block.norm.weight,
            rmsnorm_eps=1e-5,
            outproj_weight=block.out_proj.weight,
            headdim=4,
            norm_before_gate=False,
        )

    assert_like(tmp_path, model, block, torch.randn(1, 50, 8))


def test_mamba3_against_its_recurrence(library, tmp_path):
    name = "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined"
    kernels, skip = library(name, mamba3_siso_combined=needs_a_gpu), fixed(2)
    q_bias, k_bias = fixed(2, 2, 4)

    def model(q, k, v, steps, angles):
        rate, dt, trap = -F.softplus(steps[0]), F.softplus(steps[1]), steps[2]
        terms = rate * dt, dt, trap, q_bias, k_bias, angles
        return kernels.mamba3_siso_combined(q, k, v, *terms, D=skip, Z=v, Input_States=None)

    def plain(q, k, v, steps, angles):
        rate, dt, share = -F.softplus(steps[0, 0]), F.softplus(steps[1, 0]), steps[2, 0].sigmoid()
        phase = F.pad((angles[0].tanh() * torch.pi * dt.T[..., None]).cumsum(0), (0, 1))
        q, k = (
            torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (2, 2))) * (1j * phase).exp())
            for x in (q[0] + q_bias, k[0] + k_bias)
        )
        state, last, y = 0, 0, []
        for t in range(len(q)):
            decay, step, now = (x[:, t, None, None] for x in ((rate * dt).exp(), dt, share))
            new = v[0, t, :, :, None] * k[t].flatten(1)[:, None]
            state, last = decay * (state + (1 - now) * step * last) + now * step * new, new
            y.append((state * q[t].flatten(1)[:, None]).sum(-1) + skip[:, None] * v[0, t])
        return torch.stack(y)[None] * F.silu(v)

    shapes = (1, 40, 1, 4), (1, 40, 1, 4), (1, 40, 2, 3), (3, 1, 2, 40), (1, 40, 2, 1)
    assert_like(tmp_path, model, plain, *(torch.randn(shape) / 2 for shape in shapes))


def test_a_kernel_that_a_module_keeps_and_a_file_borrows(library, tmp_path):
    def kernel(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
        needs_a_gpu()

    kernel.__module__ = name = "mamba_ssm.ops.selective_scan_interface"
    library(name, selective_scan_fn=kernel)
    library("unet.models.vmamba", selective_scan_fn=kernel)

    class Block(torch.nn.Module):
        def forward(self, u, delta, B, C):
            return self.scan(u, delta, A, B, C, D, None, BIAS, True)

    model = Block().eval()
    model.scan = kernel
    assert_like(tmp_path, model, expected, *operands())
    assert model.scan is kernel


def test_vmamba_in_any_package(library, tmp_path):
    kernels = library("my_project.models.csms6s", selective_scan_fn=needs_a_gpu)

    def model(u, delta, B, C):
        return kernels.selective_scan_fn(u, delta, A, B, C, D, BIAS, True, True, backend="oflex")

    assert_like(tmp_path, model, expected, *operands())


def test_depthart_autograd_function(library, tmp_path):
    function = type(
        "SelectiveScan", (torch.autograd.Function,), {"forward": staticmethod(needs_a_gpu)}
    )
    library("network.tvimblock", SelectiveScan=function)

    def model(u, delta, B, C):
        return function.apply(u, delta, A, B, C, D, BIAS, True, 4)

    assert_like(tmp_path, model, expected, *operands())


TRACE_WITH_THE_OPERATOR = """
import torch, scans
model = scans.FourWayScan(scans.depthart_scan, 4).eval()
torch.jit.trace(model, torch.randn(1, 3, 5, 5)).save("net.pt")
"""


def test_a_file_that_calls_depthart_where_it_is_not_installed(command, tmp_path):
    script = f"import sys; sys.path[:0] = {sys.path!r}{TRACE_WITH_THE_OPERATOR}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    text = command("convert", "net.pt").stdout
    assert "depthart::selective_scan does not run on this CPU" in text
    assert "plain float64 loop" in text


@pytest.mark.parametrize("family", ["Mamba", "FalconMamba", "Mamba2"])
def test_transformers(family, converts):
    sizes = {"hidden_size": 8, "num_heads": 2, "head_dim": 8, "n_groups": 1, "state_size": 4}
    config = getattr(transformers, f"{family}Config")(
        **sizes, num_hidden_layers=1, vocab_size=30, use_cache=False
    )
    converted = converts(
        getattr(transformers, f"{family}Model")(config), torch.randint(30, (1, 200))
    )
    assert any(name.startswith("transformers_mamba") for name in converted.patches)
    assert len(converted.layers) < 500
