"""What vLLM needs to run on a CPU, without its C++ extension, as nearly as possible as it does on a GPU.

engine       a handle on vLLM in another process
models       checkpoints that only these tests load. Neither of these two imports vLLM
session      the other process's side
platform     the platform, which vLLM finds by an entry point
worker       the worker: it says where launches go, and answers the tests' questions
graphs       replays in Python in place of CUDA graphs
stand_ins    PyTorch in place of vLLM's FP8 products and its generic indexer
choices      what our indexer chose, for the oracle
"""


def find_platform():
    return f"{__name__}.platform.Platform"
