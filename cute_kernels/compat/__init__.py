"""Other libraries' calls on our operators, with their names, argument order, shapes and LSEs.

An option that would change the result and that we lack raises. No tensor is read on the host.

Each call hands the arguments that matter to a `replayed` function, so that a warm one skips its
checks and views. Hints stay out of that, since a plan is kept for each value of an int, and so
does any arithmetic on the results.
"""
