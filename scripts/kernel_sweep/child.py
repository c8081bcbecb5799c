"""Runs the nets in `jobs.pickle`, from a given one on, and appends each result to `results`.

It needs only numpy and ncnn, so an emulated Python can run it.
"""

import pickle
import sys
from pathlib import Path

import ncnn
import numpy as np


def result_of(param: str, weights: bytes, inputs: list, in_fp16: bool, threads: int) -> object:
    net = ncnn.Net()
    net.opt.num_threads = threads
    for option in () if in_fp16 else ("fp16_packed", "fp16_storage", "fp16_arithmetic"):
        setattr(net.opt, f"use_{option}", False)
    if net.load_param_mem(param):
        return "ncnn refuses the layer"
    net.load_model_mem(weights)
    with net.create_extractor() as extractor:
        for number, (shape, dtype, content) in enumerate(inputs):
            array = np.frombuffer(content, dtype).reshape(shape).copy()
            extractor.input(f"in{number}", ncnn.Mat(array).clone())
        status, mat = extractor.extract("out0")
        if status or mat.empty():
            return f"extracting gives status {status}"
        array = np.array(mat)
        return array.shape, array.tobytes()


if __name__ == "__main__":
    first, in_fp16 = int(sys.argv[1]), sys.argv[2] == "fp16"
    with Path("results").open("ab", buffering=0) as results:
        for *job, threads in pickle.loads(Path("jobs.pickle").read_bytes())[first:]:
            results.write(pickle.dumps(result_of(*job, in_fp16, threads), protocol=4))
