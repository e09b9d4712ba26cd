"""Every witness by name, the quickest first. Each is a function that compiles a `Trial`."""

from tests.witnesses import (
    flashinfer_mla,
    gluon_copies,
    gluon_fragments,
    gluon_mma,
    gluon_scaled_mma,
    gluon_threads,
    gluon_warp_mma,
    triton_matmul,
    triton_scalars,
)

WITNESSES = {
    name: build
    for module in (
        gluon_threads,
        triton_scalars,
        gluon_copies,
        gluon_fragments,
        gluon_warp_mma,
        gluon_mma,
        gluon_scaled_mma,
        triton_matmul,
        flashinfer_mla,
    )
    for name, build in module.WITNESSES.items()
}
