"""Other libraries' calls, with their names, argument order, shapes and LSE conventions, on our operators.

An option that would change the result and that we lack raises. No tensor is read on the host.
"""
