from cute_kernels.runtime.target import ARCHITECTURES


def pytest_addoption(parser):
    parser.addoption("--arch", default="sm_100a", choices=ARCHITECTURES.values(), help="the target that ptxcheck runs")
