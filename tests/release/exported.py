"""A module whose program release 2dcc9dc saved with `torch.export`, as `exported.pt2`."""

import torch

import lanewise as lw


@lw.fuse
def noisy(x, gain, seed):
    return lw.normal(x * gain, 0.5, seed=seed), x > 0


class Calls(torch.nn.Module):
    def forward(self, x):
        scaled = lw.quantize(x, "nvfp4", global_scale=torch.ones(()))
        return (
            lw.cast(lw.max_pool(lw.prelu(x, 0.5, max=6.0), 2), torch.float16),
            lw.poisson(x.abs(), seed=2**63 + 5, stream=2),
            lw.normal(x.double(), seed=1, dtype="float32"),
            lw.dequantize(scaled),
            *noisy(x, 2.0, seed=3),
            lw.poisson(x.abs() + 50),
        )


X = torch.linspace(-8, 8, 128).reshape(1, 2, 4, 16)
