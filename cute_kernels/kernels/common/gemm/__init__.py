"""The weight-streaming GEMM template, on which every projection runs.

At decode sizes a projection is bound by reading its weights. So the weights take the MMA's M side
and stream through a ring, and the few tokens sit on N: a tile's result is weights · activationsᵀ.

Three parties make a kernel:

    this package   the loaders, the input warps, split-K over a cluster, and the scales
    a back end     the MMAs and the choice of tiles: `sm100/gemm` and `warp_mma/gemm`
    an operator    what to multiply and what to do with the result: `common/projections`

A persistent grid walks over *items*. An item is a tile of tokens by one *unit* of weights, which is
a head or a tile of rows. The operator lists the `Product`s of a unit, and each has an epilogue. It
then runs on both back ends. This is all of out = x · weightsᵀ, in 16 bits and for up to 64 tokens:

    @dataclass(frozen=True)
    class Matmul(Projection):  # on the host
        def tensor_maps(self, arguments):
            return {
                "weights": weight_map(arguments["weights"], arguments["rows"]),
                "x": arguments["x"].mapped(self.config, arguments["schedule"]),
            }

        def bind(self, params):
            return MatmulOperator(**params)

    @dataclass(frozen=True)
    class MatmulOperator(Operator):  # on the device: a field for each argument of the launch
        schedule: Schedule
        weights: TmaMap
        x: Activations
        out: GlobalTensor
        rows: Int32
        features: Int32
        depth: Int32

        def products(self, unit):
            product = Product(
                weights=self.weights,
                activations=self.x,
                depth=self.depth,
                rows=self.rows,
                first_row=unit * self.rows,
                features=self.features,
                finish=self.store,
            )
            return [product]

        def store(self, piece):
            rounded = [value.to(self.out.dtype) for value in piece.values]
            piece.store(self.out, (piece.feature,), rounded)

    chosen = plan(backend.gemm, executor.target, (1, tokens), x.dtype, weights[None])
    start = executor.prepare(
        backend.gemm.kernel(Matmul("matmul", chosen.config)),
        schedule=chosen.schedule,
        weights=weights[None],  # [head, feature, depth]
        x=Activations(x[None, :, None]),  # [outer, inner, head, depth]
        out=out,
        rows=chosen.rows,
        features=weights.shape[0],
        depth=weights.shape[1],
    )

`projections/linear.py` adds heads, 8-bit weights, and the epilogue that CTA pairs need.

Read parts.py first, for all that an operator can plug in, and then a back end's kernel.py, for the
roles and rings. The other files:

    config.py, plan.py, schedule.py   what is compiled in, how a launcher asks for it, the items
    kernel.py, cta.py, rings.py       the launch, and what a CTA's roles share
    load.py, input_warps.py           those roles, and epilogue.py for the epilogue's common part
    inputs.py                         activations that TMA loads, and their input stages
    quantise_stage.py, quantise.py    quantising them: in the kernel, or in a launch ahead of it
    codes.py, peaks.py, norm.py       the arithmetic of that
    block_scales.py                   the scales of weights in blocks, in each stored form
    product_launch.py                 a launch that is not prepared yet, so that it can be joined
    side_by_side.py                   two products in one launch
"""
