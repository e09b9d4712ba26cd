"""`select_keys`: a launch that scores every key, and a launch that selects.

The *scorer* has a back end's MMAs, in sm100/indexer or warp_mma/indexer. It leaves each row's
scores in scratch, with the maximum of every eight. The *selector* finds the best scores from those
maxima, and so reads few of the others. A row is one query token, with all its heads.

`score_keys` is the scorer alone, on a tensor of the caller's.

    launcher.py            chunks of rows, each with the two launches
    requests.py            which request a row belongs to, and how many keys it sees
    scores.py              the scratch between the launches
    given_rows.py          what `score_keys` has in the place of those two
    config.py, cta.py      what a scorer fixes at compile time, and what its roles share
    load.py, query.py      the roles that both scorers have
    heads.py               the weighted sum over a token's heads
    codes.py               the arithmetic of the formats, which `index_prolog` shares
    select.py              the selector
    team.py                the warps that share a row: a CTA's, or a cluster's
    threshold.py           their search; passing.py stores what it finds
"""
