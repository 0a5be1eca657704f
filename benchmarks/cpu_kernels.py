"""Print which kernels Alambique chooses on this CPU, as JSON. The other benchmarks start with it."""

import json

import torch

from alambique.kernels.devices import choose_precision
from alambique.kernels.fast import int16, kernels_in_use
from alambique.kernels.frozen.int8 import has_onednn_int8
from alambique.kernels.frozen.int8_kernel import beats_onednn
from alambique.muon.hardware import vector_width


def main() -> None:
    precision = choose_precision(torch.device("cpu"))
    found = {
        "vectors": vector_width(),
        "threads": torch.get_num_threads(),
        "layers": "our kernels" if kernels_in_use() else "plain torch",
        "matmuls": precision + (" and int16" if precision == "fp32" and int16.beats_fp32() else ""),
        "int8": "none" if not has_onednn_int8() else "our kernel" if beats_onednn() else "oneDNN",
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
