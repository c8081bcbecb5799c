"""A published diffusion model, with a faster solver than its own.

    pnnx-patcher convert examples/image_generator.py:ddim --task pipeline -o build/ddim

Then `patcher.load("build/ddim/ddim", seed=0)(20)["images"]` is a picture of 32 by 32 pixels.
"""

from diffusers import DDIMPipeline


def ddim():
    pipe = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipe.set_progress_bar_config(disable=True)
    return (lambda steps: pipe(num_inference_steps=steps, output_type="np")), (20,)
