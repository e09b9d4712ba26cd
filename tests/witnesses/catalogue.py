"""Every witness by name, the quickest first. Each is a function that compiles a `Trial`."""

from tests.witnesses import flashinfer_mla, gluon_copies, gluon_fragments, gluon_mma, gluon_threads, triton_matmul

WITNESSES = {
    name: build
    for module in (gluon_threads, gluon_copies, gluon_fragments, gluon_mma, triton_matmul, flashinfer_mla)
    for name, build in module.WITNESSES.items()
}
