"""The operators that plug into the GEMM template of `common/gemm`, with their launchers.

    mla_prolog      prolog_launcher.py: prolog_down.py, sometimes prolog_norm.py, and prolog_up.py
    mla_output      output_launcher.py: linear.py, twice
    index_prolog    index_launcher.py: linear.py, twice, and index_finish.py
    indexed_prolog  indexed_launcher.py: both prologs, whose products share launches
    glm_qkv         glm_launcher.py: glm_norm.py, glm.py and glm_epilogue.py

Each GEMM has a `Projection`, which describes its tensor maps on the host, and an `Operator`, which
lists a work item's products on the device. Both back ends run the same ones. linear.py is the
shortest.
"""
